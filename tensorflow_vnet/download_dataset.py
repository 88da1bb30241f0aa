"""The reference's download script."""

import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
    from tensorflow_vnet.scripts import download

    sys.exit(download(sys.argv[1:]))
