"""The reference's scoring of extracted softmax outputs."""

import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
    from pytorch_fixres_npu.commands.softmax import main

    sys.exit(main())
