"""The Python API, which the exporter also uses."""
