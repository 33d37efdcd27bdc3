"""Datasets from users' own images, text and tables."""
