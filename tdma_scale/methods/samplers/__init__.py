"""Samplers: how often each class is drawn."""
