"""Notebooks, editors and shells, each a job."""
