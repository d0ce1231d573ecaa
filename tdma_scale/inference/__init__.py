"""The one way that a frozen network runs."""
