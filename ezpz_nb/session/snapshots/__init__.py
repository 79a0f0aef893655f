"""The kernel's side of snapshots: saving, restoring, handing over to new ranks, and autosave."""
