"""Scans and masks in NumPy: files, geometry, labels, resampling and windows. No TensorFlow."""
