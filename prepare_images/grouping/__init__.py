"""Finding the images that belong together, and so must stay in one split."""
