"""The models and optimizers of a rank, and bringing replicas back in step."""
