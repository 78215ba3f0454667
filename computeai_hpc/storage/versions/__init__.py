"""Named things with versions that never change: datasets, shared code and models."""
