"""End-to-end training of low-rank encoder adapters, the head and the early exits, in torch."""
