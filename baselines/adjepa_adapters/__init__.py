"""Adapters for the world models of other libraries. They need the `adapters` extra.

A module here imports its library only inside functions, so a class loads without the extra.
"""
