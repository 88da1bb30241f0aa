"""The index, which says which image has which label, split and group, and where it comes from."""
