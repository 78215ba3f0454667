"""Fetch the files of a dataset or a model from a folder, an archive, a URL or a hub."""
