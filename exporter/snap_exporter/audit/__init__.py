"""snap-model audit: measures which features a detector's decision depends on."""
