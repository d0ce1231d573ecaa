"""Folders of images, read by their structure: which folders are splits, and which are classes."""
