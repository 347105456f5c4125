"""How often the default gates stop a good release, and let a bad one past the first wave."""

from collections import Counter

from tests.support.fleets import FAULTS, rehearse

GOOD, EACH_BAD, FIRST_SEED = 500, 200, 100_000


def main():
    endings = [rehearse(FIRST_SEED + seed) for seed in range(GOOD)]
    print(f"{GOOD} good releases: {dict(Counter(ending for ending, _, _ in endings))}")
    for ending, wave, sentence in endings:
        if ending != "completed":
            print(f"  {ending} in wave {wave + 1}: {sentence}")
    for number, fault in enumerate(FAULTS, start=1):
        seen = Counter(
            rehearse(FIRST_SEED + 1000 * number + seed, fault)[:2] for seed in range(EACH_BAD)
        )
        halted, held = (seen[ending, 0] / EACH_BAD for ending in ("halted", "waiting"))
        print(
            f"{EACH_BAD} with {fault}: {halted:.1%} halted in the first wave, {held:.1%} held there"
        )


if __name__ == "__main__":
    main()
