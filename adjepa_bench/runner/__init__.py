"""Plan cells, run them locally or on a cluster, and store their results."""
