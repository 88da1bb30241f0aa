"""The reference's second stage: fine-tuning at the test size."""

import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
    from pytorch_fixres_npu.cli import main

    sys.exit(main(script=Path(__file__).name))
