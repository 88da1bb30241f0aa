"""What an app starts, for its prepare command and before a training."""

import os
import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
    from prepare_images.cli import main

    status = main()
    if any(word.startswith("--for-app") for word in sys.argv):
        os._exit(status)  # an orderly exit would trim the cache of shards that the app will read
    sys.exit(status)
