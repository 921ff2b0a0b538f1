"""snap-model prompts."""
