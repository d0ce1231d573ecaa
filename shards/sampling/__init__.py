"""Which sample stands at which position of which step."""
