"""Episodes: collected from a seed, cached on disk, and served to models as batches."""
