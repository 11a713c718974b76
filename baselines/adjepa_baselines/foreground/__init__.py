"""A reward-free model of the part of the observation that looks like what the actions move."""
