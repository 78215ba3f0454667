"""The command line. Each file in commands/ parses one command, calls the client, and prints."""
