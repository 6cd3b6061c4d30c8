"""The time from `omni-gateway serve` to `/ready`, at a first start and at later ones.

python -m benchmarks.start [--preset quality]
"""

import sys
import time

from tests.servers import serve

if __name__ == "__main__":
    for number in range(1, 5):
        started = time.perf_counter()
        with serve(*sys.argv[1:]):
            print(f"Start {number}: {time.perf_counter() - started:.1f} s", flush=True)
