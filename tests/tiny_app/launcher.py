"""Start this machine's ranks and wait for them: launcher.py FIRST_RANK COUNT COMMAND..."""

import os
import subprocess
import sys

if __name__ == "__main__":
    first_rank = int(sys.argv[1])
    count = int(sys.argv[2])
    processes = [
        subprocess.Popen(sys.argv[3:], env=os.environ | {"TINY_RANK": str(rank)})
        for rank in range(first_rank, first_rank + count)
    ]
    for process in processes:
        process.wait()
