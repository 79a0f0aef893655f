"""The ranks as the kernel has them: starting, attaching, requests, and the one owner of their state."""
