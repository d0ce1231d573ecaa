"""From a source to a dataset's files."""
