"""One file for each architecture: its config, its forward pass, and how files hold it."""
