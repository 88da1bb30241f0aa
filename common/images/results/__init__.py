"""What a classifier's result shows besides its scores."""
