"""Readers of labelled images as people keep them: folders, tables, Parquet and CIFAR archives."""
