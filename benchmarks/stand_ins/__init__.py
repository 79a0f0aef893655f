"""Ranks without torch, many to a process, behind the real controller and under a real kernel."""
