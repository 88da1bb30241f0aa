"""What the Makefile runs. None of it is installed."""
