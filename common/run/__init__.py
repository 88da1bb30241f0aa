"""The protocol of a run, its folder and its results."""
