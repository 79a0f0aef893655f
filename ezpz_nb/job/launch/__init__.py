"""From an allocation to the command that starts its ranks."""
