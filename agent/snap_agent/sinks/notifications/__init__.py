"""--notify: what the desktop notifications say, and how each platform shows them."""
