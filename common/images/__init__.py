"""What only the four image classifiers need."""
