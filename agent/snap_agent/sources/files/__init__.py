"""Sources that read files, directories and archives."""
