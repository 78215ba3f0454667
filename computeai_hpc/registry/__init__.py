"""What users do with datasets, shared code and models."""
