"""Listing and decoding images, labels, sample order and downloads."""
