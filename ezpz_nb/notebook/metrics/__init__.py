"""The dashboard under a cell, and `%ezpz_metrics`."""
