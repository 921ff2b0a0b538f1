"""Shipped recipes and heads, one folder a model."""
