"""Sorts the speech of one stream by speaker, between segmentation and scoring."""
