"""The model registry."""

from computeai_hpc.tui.pages import Page

PAGE = Page("Models", order=70)
