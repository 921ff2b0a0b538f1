"""Sources that capture from audio devices."""
