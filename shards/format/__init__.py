"""What a dataset stores beside its tars: the manifest and each split's index."""
