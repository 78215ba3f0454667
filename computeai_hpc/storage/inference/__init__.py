"""The files of a job that runs a model over a dataset."""
