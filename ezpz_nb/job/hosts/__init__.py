"""The hosts of a job: their names, addresses and resources."""
