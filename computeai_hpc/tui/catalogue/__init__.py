"""The models that projects and the site offer."""

from computeai_hpc.tui.pages import Page

PAGE = Page("Catalogue", order=220, key="L")
