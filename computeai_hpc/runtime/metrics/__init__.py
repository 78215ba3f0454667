"""Training metrics, from wherever the script put them."""
