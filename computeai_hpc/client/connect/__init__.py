"""The caller's side of a deployment. It may run on a laptop."""
