"""What the apps must agree on exactly. Imports no training framework."""

import sys

from common.alias_hook import Aliases
from common.aliases import ALIASES

__version__ = "0.1.0"

sys.meta_path.insert(0, Aliases(__name__, ALIASES))
