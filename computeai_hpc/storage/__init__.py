"""The files that computeai keeps, and the readers of the file formats that users bring."""
