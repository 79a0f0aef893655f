"""Carries logged rows from every rank to rank 0, off the training thread."""
