"""Joining what the launcher started, under DDP or DeepSpeed."""
