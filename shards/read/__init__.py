"""A dataset's bytes, from a folder or a URL."""
