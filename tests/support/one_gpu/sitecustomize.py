"""NCCL refuses two ranks of one host on the same GPU, so every process claims a host of its own."""

import os

os.environ["NCCL_HOSTID"] = f"process-{os.getpid()}"
