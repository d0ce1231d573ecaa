"""The one step loop, and what it steps."""
