"""Other libraries' interfaces, served by the core."""
