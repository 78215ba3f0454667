"""Deployments."""

from computeai_hpc.tui.pages import Page

PAGE = Page("Serve", order=80)
