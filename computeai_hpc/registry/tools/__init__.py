"""Install the programs that serve, fine-tune and evaluate language models."""
