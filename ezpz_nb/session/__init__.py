"""The kernel's side of a cluster: starting and ending it, running a cell, and recovering from faults."""
