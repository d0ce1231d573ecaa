"""Kinds of stage: what trains, what it needs and how it runs."""
