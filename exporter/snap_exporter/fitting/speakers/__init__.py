"""Trains the network that distinguishes the speakers of one channel."""
