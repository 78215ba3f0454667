"""The screens, one to a file, with the base classes and the helpers that they are made from."""
