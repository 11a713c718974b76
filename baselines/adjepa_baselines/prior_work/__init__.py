"""Re-implementations of other published world models, trained offline at our budgets."""
