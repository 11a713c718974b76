"""A reward-free model whose features are trained on the action-dependent observation change."""
