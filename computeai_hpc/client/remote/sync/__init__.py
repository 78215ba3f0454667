"""Copy a laptop's files to a cluster, and back."""
