"""Builds, fits and measures the graphs that snap-agent runs."""
