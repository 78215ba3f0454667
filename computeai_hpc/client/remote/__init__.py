"""The same Client from a laptop: it runs on the login node, and calls are forwarded to it over SSH."""
