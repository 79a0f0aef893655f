"""Summaries of a rank's variables and models, and the search for the first NaN."""
