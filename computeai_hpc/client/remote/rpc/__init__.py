"""Forward the client's calls, tunnels and terminals over one SSH connection."""
