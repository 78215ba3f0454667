"""Curves of several jobs on one plot."""

from computeai_hpc.tui.pages import Page

PAGE = Page("Compare", order=20)
