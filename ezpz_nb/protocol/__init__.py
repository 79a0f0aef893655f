"""What crosses between the kernel and the ranks. Standard library only."""
