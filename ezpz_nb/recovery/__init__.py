"""Training state after a fault: tracking it, comparing it between ranks, resetting it and copying it.

`plan.py` and `report.py` run in the kernel, which decides. Everything else runs on the ranks.
"""
