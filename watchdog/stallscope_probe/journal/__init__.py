"""The file in which each process records itself, and from which the sidecar reads."""
