"""Parse container headers, and split a file or a stream into segments for the decoder."""
