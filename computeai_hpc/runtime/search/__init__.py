"""A search from inside its trials: their values, when to stop one early, and the budget that they share."""
