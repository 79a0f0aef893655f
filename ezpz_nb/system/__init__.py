"""Processes, private files and other programs."""
