"""The kernel's side: magics, the life of a cluster, running a cell and recovering from faults."""
