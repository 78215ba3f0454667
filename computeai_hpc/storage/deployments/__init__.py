"""The stored files of deployments, keys, routes and token counts."""
