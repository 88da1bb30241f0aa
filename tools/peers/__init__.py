"""The peers' side of `make benchmark`. They run in an environment of their own."""
