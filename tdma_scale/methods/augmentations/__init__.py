"""Feature augmentations."""
