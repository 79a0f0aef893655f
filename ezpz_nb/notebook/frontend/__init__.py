"""What the kernel does for a front end: the panel, completion, and where a cell runs."""
