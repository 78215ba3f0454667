"""What runs inside an allocation. It starts on the standard library and msgspec alone."""
