"""Checkpoints, and one module for each family of encoders."""
