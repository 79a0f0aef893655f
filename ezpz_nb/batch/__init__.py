"""Notebooks and scripts as batch jobs: submitting them, running them, and going on in the next job."""
