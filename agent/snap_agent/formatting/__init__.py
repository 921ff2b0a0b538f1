"""Human-readable formatting of times, probabilities and events."""
