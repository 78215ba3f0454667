"""The screens of the top bar, in their order."""

from importlib import import_module
from typing import NamedTuple

from textual.screen import Screen


class Page(NamedTuple):
    key: str
    title: str
    class_name: str


# Each name is that of a file in screens/. The app opens with the first.
PAGES = {
    "jobs": Page("1", "Jobs", "JobsScreen"),
    "compare": Page("2", "Compare", "CompareScreen"),
    "submit": Page("3", "Submit", "SubmitScreen"),
    "cluster": Page("4", "Cluster", "ClusterScreen"),
    "data": Page("5", "Data", "DataScreen"),
    "code": Page("6", "Code", "CodeScreen"),
    "models": Page("7", "Models", "ModelsScreen"),
    "serve": Page("8", "Serve", "ServeScreen"),
    "sessions": Page("9", "Notebooks", "SessionsScreen"),
    "all_clusters": Page("0", "All", "AllClustersScreen"),
    "projects": Page("P", "Projects", "ProjectsScreen"),
    "usage": Page("U", "Usage", "UsageScreen"),
    "catalogue": Page("L", "Catalogue", "CatalogueScreen"),
    "chat": Page("T", "Chat", "ChatScreen"),
}


def make_screen(name: str) -> Screen[None]:
    """Return a page's screen. Its file is imported only now, so that the first paint waits for no other screen."""
    module = import_module(f"computeai_hpc.tui.screens.{name}")
    screen: Screen[None] = getattr(module, PAGES[name].class_name)()
    return screen
