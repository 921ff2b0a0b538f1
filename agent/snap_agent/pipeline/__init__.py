"""Samples to events, without I/O."""
