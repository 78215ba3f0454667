"""What runs in a service's job: Triton on private sockets, and the one door to it."""
