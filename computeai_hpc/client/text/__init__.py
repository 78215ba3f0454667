"""Reports as text, the same on the command line and in the terminal UI."""
