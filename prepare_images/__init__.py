"""Turns a user's images into an index. Every guess about them is made here, and shown."""

import os

# The program has its own processes and threads, and its matrices are too small for BLAS's.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
