"""What the apps must agree on exactly. Imports no training framework."""
