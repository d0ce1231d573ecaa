"""The augmented loss on a CPU."""
