"""Shared code."""

from computeai_hpc.tui.pages import Page

PAGE = Page("Code", order=60)
