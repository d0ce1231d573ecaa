"""Losses: logits and labels to one loss a row."""
