"""One file for each command, which defines a click command with the file's name. cli/main.py lists the names.

A file's docstring is shown to users. Its first line is the command's summary in `computeai --help`, and its lines
that start with "computeai" are the examples in the help of the command and of its subcommands.
"""
