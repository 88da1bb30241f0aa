"""The reference's example. See --help."""

import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).resolve().parents[2]))
    from tensorflow_vnet.scripts import run_example

    sys.exit(run_example("benchmark", sys.argv[1:]))
