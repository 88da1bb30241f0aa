"""Networks, layers and losses."""

import os

# With AVX-512, MindSpore's oneDNN falls back to convolutions that are up to 120 times slower. This
# is set here, and not by the app's package, so that reading a packed file leaves a host alone.
os.environ.setdefault("ONEDNN_MAX_CPU_ISA", "AVX2")
