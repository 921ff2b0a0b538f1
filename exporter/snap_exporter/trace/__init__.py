"""Source verification: whether clips have the same generator."""
