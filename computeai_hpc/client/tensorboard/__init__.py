"""TensorBoard on the curves that the client reads. Only `following` works without the extra."""
