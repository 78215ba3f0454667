"""The user's files on scratch. Plain files are the truth; each has one writer."""
