"""The terminal UI. It calls only the client. A folder whose package has a PAGE is a screen in the top bar."""
