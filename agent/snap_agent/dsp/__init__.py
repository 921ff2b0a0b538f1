"""Signal processing on NumPy arrays, independent of events and streams."""
