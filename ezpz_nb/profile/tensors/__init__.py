"""What this rank's tensors take, and what they are for. Importing these modules imports torch."""
