"""The model interface, the model registry and the shared training loop."""
