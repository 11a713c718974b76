"""One module for each environment family, with all of its task settings and budgets."""
