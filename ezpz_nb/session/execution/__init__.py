"""One cell's life, its requests for input, and push and pull."""
