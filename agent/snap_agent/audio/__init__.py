"""Bytes to samples: containers, codecs and resampling."""
