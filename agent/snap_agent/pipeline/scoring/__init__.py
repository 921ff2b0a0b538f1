"""Converts speech blocks to events, on the main thread."""
