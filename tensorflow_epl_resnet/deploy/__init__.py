"""Saved weights, export formats and inference engines."""
