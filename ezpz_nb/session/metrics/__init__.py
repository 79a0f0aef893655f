"""The dashboard under a cell, and finding a run by its name."""
