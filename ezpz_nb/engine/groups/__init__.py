"""Counting the operations of process groups, and closing and rebuilding the groups."""
