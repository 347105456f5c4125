"""How often the gate for counts stops a good release, and one that misses people."""

import statistics
from collections import Counter

from tests.support.doors import SIZES, history_of, rehearse

GOOD, EACH_BAD = 1000, 300
FIRST_SEED = 100_000  # The gate was tuned on those under 10,000.
DAYTIME = (9, 17)


def main():
    endings = [rehearse(FIRST_SEED + it) for it in range(GOOD)]
    held = sorted(minutes for _, _, minutes in endings if minutes)
    print(f"{GOOD} good releases, at any hour: {dict(Counter(it[0] for it in endings))}")
    print(f"  {len(held)} were held back, by {statistics.median(held)} minutes, {held[-1]} at most")
    for number, finds in enumerate((0.5, 0), start=2):
        seeds = range(FIRST_SEED + 1000 * number, FIRST_SEED + 1000 * number + EACH_BAD)
        endings = {seed: rehearse(seed, finds, DAYTIME) for seed in seeds}
        print(f"{EACH_BAD} that find {finds:.0%}, begun from 9 to 17 on any day of the week:")
        for at, size in enumerate(SIZES):
            for name, has_week in (("a week of counts", True), ("2 days or none", False)):
                ours = [
                    (outcome, wave + 1)
                    for seed, (outcome, wave, _) in endings.items()
                    if seed % len(SIZES) == at and (history_of(seed) >= 7) == has_week
                ]
                print(f"  {size} devices with {name}, by wave: {sorted(Counter(ours).items())}")


if __name__ == "__main__":
    main()
