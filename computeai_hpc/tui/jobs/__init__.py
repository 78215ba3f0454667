"""The list of jobs."""

from computeai_hpc.tui.pages import Page

PAGE = Page("Jobs", order=10)
