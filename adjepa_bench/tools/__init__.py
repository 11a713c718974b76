"""Tools for model authors: checker, scaffold, task preview and data export."""
