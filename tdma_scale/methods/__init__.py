"""The long-tail methods, one to a file. Each registers itself, as a plug-in does."""
