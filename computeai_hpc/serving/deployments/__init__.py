"""Deployments, as a client sees them."""
