"""A playground for language models."""

from computeai_hpc.tui.pages import Page

PAGE = Page("Chat", order=230, key="T")
