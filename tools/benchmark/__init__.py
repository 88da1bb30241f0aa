"""make benchmark: the apps beside the programs that people would use instead."""
