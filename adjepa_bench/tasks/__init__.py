"""Tasks: an environment with its budgets, goal and data settings."""
