"""Where the hours went."""

from computeai_hpc.tui.pages import Page

PAGE = Page("Usage", order=210, key="U")
