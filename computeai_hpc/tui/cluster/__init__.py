"""Free GPUs, the queue and scratch."""

from computeai_hpc.tui.pages import Page

PAGE = Page("Cluster", order=40)
