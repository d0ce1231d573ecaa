"""A part is a module whose `CHECKS` take the lab, and return what they saw or raise `Failed` or `Skipped`."""
