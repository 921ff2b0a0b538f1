"""Simulated channel conditions: codecs, acoustics and noise suppressors."""
