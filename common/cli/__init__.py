"""Flags, recipes, help and the doctor command."""
