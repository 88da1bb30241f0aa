"""Finding the images of a data set, with their labels and their splits."""
