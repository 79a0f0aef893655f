"""The one way to walk, digest, pickle and store the values of a program.

Push, pull, snapshots, checkpoints, spawned workers and inspection all build on this package. A kernel that
moves only plain values never imports torch, so most modules here import it only when they meet a tensor.
"""
