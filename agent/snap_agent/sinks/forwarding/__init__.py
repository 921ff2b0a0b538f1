"""Sinks that send alerts and summaries to another system."""
