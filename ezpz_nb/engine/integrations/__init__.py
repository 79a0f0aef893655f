"""Lets code that was written for torchrun, or for a training framework, take the ranks as they are."""
