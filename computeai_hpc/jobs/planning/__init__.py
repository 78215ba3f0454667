"""Turn a JobSpec into a Plan for one cluster."""
