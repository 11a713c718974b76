"""The result schema, the score table, the output directory and statistics over seeds."""
