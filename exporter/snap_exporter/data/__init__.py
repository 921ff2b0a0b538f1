"""Labelled datasets, audio augmentation and the embedding cache."""
