"""How often the gate for counts stops a good release, and one that misses people."""

import statistics
import sys
from collections import Counter

from tests.support.doors import HISTORIES, SIZES, rehearse

GOOD, EACH_BAD = 2000, 400
FIRST_SEED = 100_000  # The gate was tuned on those under 10,000.
DAYTIME = (9, 17)


def main(first=FIRST_SEED, share=1.0):
    endings = [rehearse(first + it) for it in range(int(GOOD * share))]
    held = sorted(minutes for _, _, minutes in endings)
    print(f"{len(endings)} good releases, at any hour: {dict(Counter(it[0] for it in endings))}")
    print(
        f"  {sum(map(bool, held)) / len(held):.0%} were held back, those by a median of "
        f"{statistics.median(filter(None, held)):.0f} minutes, and by {held[-1]} at most"
    )
    for number, finds in enumerate((0.5, 0), start=2):
        seeds = [first + 1000 * number + it for it in range(int(EACH_BAD * share))]
        endings = {seed: rehearse(seed, finds, DAYTIME) for seed in seeds}
        print(f"{len(seeds)} that find {finds:.0%}, begun from 9 to 17 on any day of the week:")
        for at, size in enumerate(SIZES):
            ours = {seed: it for seed, it in endings.items() if seed % len(SIZES) == at}
            new = [it for seed, it in ours.items() if seed // len(SIZES) % len(HISTORIES) == 0]
            caught = sum(it[0] == "fail" for it in new)
            print(
                f"  {size} devices: {dict(Counter(it[0] for it in ours.values()))}; halted in wave "
                f"{dict(Counter(it[1] + 1 for it in ours.values() if it[0] == 'fail'))}; "
                f"{caught} of {len(new)} on a first day"
            )


if __name__ == "__main__":
    main(*(kind(it) for kind, it in zip((int, float), sys.argv[1:], strict=False)))
