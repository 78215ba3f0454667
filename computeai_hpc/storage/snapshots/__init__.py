"""Freeze a project's code at submit, and unpack the frozen code for a job."""
