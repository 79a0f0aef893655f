"""Builds the command that starts ranks on an allocation's hosts."""
