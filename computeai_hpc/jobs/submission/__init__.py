"""Submit, resume, cancel and remove jobs."""
