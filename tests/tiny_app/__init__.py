"""A linear image classifier in NumPy, built on common/ as the five apps are.

It starts in under a second, so the contract tests try on it all that common/ does for every app:
the run's folder, resuming, verdicts, signals and the supervisor. It stands in for no framework.
"""

from pathlib import Path

FOLDER = Path(__file__).parent
APP = FOLDER.name
PACKAGES = ("numpy", "pillow")
