"""Datasets."""

from computeai_hpc.tui.pages import Page

PAGE = Page("Data", order=50)
