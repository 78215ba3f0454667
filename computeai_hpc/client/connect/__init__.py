"""Call deployments and sessions, from the login node or from a laptop."""
