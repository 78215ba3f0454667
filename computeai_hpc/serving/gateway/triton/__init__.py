"""Start Triton, and check the requests that go to Triton."""
