"""Hooks: work at the start or end of a step, an epoch or a stage."""
