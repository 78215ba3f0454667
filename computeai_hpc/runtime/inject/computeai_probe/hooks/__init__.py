"""One file for each library. None imports its library: each is handed the module that the script imported."""
