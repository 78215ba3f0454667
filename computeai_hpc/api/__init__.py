"""The Python API, which docs/python.md describes. It is a front end, and so only calls the client."""
