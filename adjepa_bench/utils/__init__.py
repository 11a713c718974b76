"""Files, imports, hashes and progress display. Nothing here knows a task or a model."""
