"""The programs that run beside the ranks, and the files and messages that they share with the kernel."""
