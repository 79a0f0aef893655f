"""Tracks the loops of the user's program, so that a cell that was cut off can go on from where it was."""
