"""A run on disk, and as tables, curves and reports."""
