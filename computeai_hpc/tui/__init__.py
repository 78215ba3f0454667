"""The terminal UI. It calls only the client. pages.py lists the screens of the top bar."""
