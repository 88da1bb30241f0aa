"""Finding the images of a data set and their classes, in folders, tables and shards."""
