"""`--find-nan`: ends a cell at the first value that is not finite."""
