"""The cache of all that is derived from users' data, and can be made again.

An entry is a private folder, named by its kind and by a digest of all that shaped it. A damaged
entry is made again. Past one bound the least recently used go, but none that a live process uses.
"""

from common.cache.entries import CacheError, hold, lock_value, open_entry, read, write
from common.cache.eviction import clear

__all__ = ["CacheError", "clear", "hold", "lock_value", "open_entry", "read", "write"]
