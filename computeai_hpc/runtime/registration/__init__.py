"""From a completed job to a version of a model."""
