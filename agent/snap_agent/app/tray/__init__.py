"""The tray icon, a client of the control channel."""
