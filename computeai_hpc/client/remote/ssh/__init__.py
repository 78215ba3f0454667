"""Log in to a cluster over SSH."""
