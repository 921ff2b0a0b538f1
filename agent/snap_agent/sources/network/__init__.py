"""Calls that arrive over the network. One thread serves all listeners."""
