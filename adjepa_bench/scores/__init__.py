"""Every score, computed by the harness from a model's `encode` and `predict`."""
