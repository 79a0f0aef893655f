"""The agent that runs on each rank. Nothing here is public."""
