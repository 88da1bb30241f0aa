"""The entry script of NVIDIA's reference, with its flags and default paths."""

import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
    from paddle_resnet.cli import main

    sys.exit(main(reference=True))
