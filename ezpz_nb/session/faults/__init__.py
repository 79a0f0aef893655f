"""After a fault: unblocking ranks, repairing groups and models, and saying what happened."""
