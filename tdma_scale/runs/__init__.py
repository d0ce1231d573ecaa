"""A run's folder: its record of inputs, checkpoints and log."""
