"""The form for a new job."""

from computeai_hpc.tui.pages import Page

PAGE = Page("Submit", order=30)
