"""The user's projects, and the one that jobs are charged to."""

from computeai_hpc.tui.pages import Page

PAGE = Page("Projects", order=200, key="P")
