"""Methods by name, ours and the user's alike."""
