"""Settings, the command line, the run loop and the Python API."""
