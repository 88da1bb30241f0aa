"""What the apps must agree on exactly. Imports no training framework."""

__version__ = "0.1.0"
