"""`snap-agent console`: a local web page on the history and the control channel."""
