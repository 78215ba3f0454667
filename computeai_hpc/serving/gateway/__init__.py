"""What runs in a service's job: Triton, an engine, a router or a notebook, and the gateway in front of it."""
