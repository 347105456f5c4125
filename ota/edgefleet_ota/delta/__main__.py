"""`python -m edgefleet_ota.delta SIZE [OLD]` applies the delta that is piped through it.

A process of its own gives back all the memory that NumPy and the codecs take.
"""

import os
import sys
from contextlib import nullcontext
from pathlib import Path

from edgefleet_ota.delta.apply import apply_delta
from edgefleet_ota.errors import TamperedError

if __name__ == "__main__":
    os.nice(10)
    size, *old = sys.argv[1:]
    try:
        with Path(old[0]).open("rb") if old else nullcontext() as base, os.fdopen(1, "wb") as out:
            apply_delta(sys.stdin.buffer, base, out, int(size))
    except (TamperedError, OSError) as error:
        sys.exit(str(error))
