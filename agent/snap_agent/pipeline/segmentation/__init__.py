"""Converts samples to speech blocks, on the thread of the source."""
