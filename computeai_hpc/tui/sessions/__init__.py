"""Notebooks and shells."""

from computeai_hpc.tui.pages import Page

PAGE = Page("Notebooks", order=85)
