"""RTP without I/O, for sockets and captures alike."""
