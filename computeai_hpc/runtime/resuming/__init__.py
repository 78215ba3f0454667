"""Get a script back to its checkpoint, say early whether that will work, and see whether it did."""
