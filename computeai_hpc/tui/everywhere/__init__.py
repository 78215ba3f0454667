"""All clusters at once."""

from computeai_hpc.tui.pages import Page

PAGE = Page("All", order=88)
