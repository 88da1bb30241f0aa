"""What run.sh starts."""

import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
    from tensorflow_epl_resnet.cli import main

    sys.exit(main())
