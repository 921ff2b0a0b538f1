"""Settings, and the paths of the configuration files."""
