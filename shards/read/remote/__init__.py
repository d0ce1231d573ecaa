"""A dataset behind a URL: requests, retries and the node's cache."""
