"""A run on disk, and as tables and reports."""
