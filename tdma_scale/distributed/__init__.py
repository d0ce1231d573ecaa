"""The processes of a run: their devices, what they say to each other, and how they stop."""
