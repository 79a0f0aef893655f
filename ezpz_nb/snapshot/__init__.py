"""A rank's variables to files, and back. `folders` and `reading` need no cluster."""
