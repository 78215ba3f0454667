"""What a job asks for, and the readers that produce it."""
