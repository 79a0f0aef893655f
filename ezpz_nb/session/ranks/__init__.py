"""The kernel's side of the ranks: starting, attaching, requests, and the thread that owns their state."""
