"""Packet captures to calls.

Headers are parsed here with `struct`, because a packet library is five times slower.
"""
