"""Backbones: building them by name, from each library."""
