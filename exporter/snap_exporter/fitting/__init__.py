"""Training of heads from labelled clips."""
