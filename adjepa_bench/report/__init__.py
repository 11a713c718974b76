"""Tables, figures and pages, generated from result files without importing torch."""
