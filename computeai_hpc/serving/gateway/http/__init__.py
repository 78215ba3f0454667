"""The gateway's HTTP server, and its connections to the servers behind it."""
