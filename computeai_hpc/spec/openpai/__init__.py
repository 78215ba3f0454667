"""OpenPAI's job files, as a JobSpec."""
