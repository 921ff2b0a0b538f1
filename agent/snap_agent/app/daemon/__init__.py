"""The run loop, its status, and the control channel."""
