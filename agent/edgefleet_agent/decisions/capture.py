"""Decides which capture rule, if any, wants an answered input."""

from bisect import bisect_left, bisect_right, insort
from collections import deque
from collections.abc import Mapping

from edgefleet_ota.settings.capture import NOVEL, RANDOM, UNCERTAIN, USUAL_VALUES, Capture, Rule

# Without a value, `uncertain` takes this share of the latest answers: the least sure ones. Scores
# mean something else in each model, so no one threshold would suit them all.
UNSURE_SHARE, LATEST, FEWEST = 0.05, 400, 20
UNSURE = 0.4  # Until there are enough answers to compare with.
SURE = 0.9  # Never unsure, even if all others are surer.


def open_rules(capture: Capture, taken: Mapping[str, int]) -> dict[str, Rule]:
    """The rules that are still under their limits of count."""
    if sum(taken.values()) >= capture.limit:
        return {}
    rules = capture.active_rules.items()
    return {name: it for name, it in rules if taken.get(name, 0) < (it.limit or capture.limit)}


class Chooser:
    """Judges the answers of one release to one source of inputs."""

    def __init__(self) -> None:
        self._latest: deque[float] = deque()
        self._sorted: list[float] = []

    def rule_for(
        self,
        rules: Mapping[str, Rule],
        sureness: float | None,
        chance: float,
        *,
        is_novel: bool,
    ) -> str | None:
        """`chance` is a random number from 0 up to 1."""
        if (rule := rules.get(UNCERTAIN)) and sureness is not None:
            is_unsure = (
                sureness < rule.value if rule.value else self._is_least_sure(sureness, chance)
            )
            if is_unsure:
                return UNCERTAIN
        if is_novel and NOVEL in rules:
            return NOVEL
        rule = rules.get(RANDOM)
        share = 0 if rule is None else USUAL_VALUES[RANDOM] if rule.value is None else rule.value
        return RANDOM if chance < share else None

    def _is_least_sure(self, sureness: float, chance: float) -> bool:
        """Chance places it among equal scores, which a forest or a quantised model often gives."""
        self._latest.append(sureness)
        insort(self._sorted, sureness)
        if len(self._latest) > LATEST:
            del self._sorted[bisect_left(self._sorted, self._latest.popleft())]
        if len(self._sorted) < FEWEST:
            return sureness < UNSURE
        first, after = bisect_left(self._sorted, sureness), bisect_right(self._sorted, sureness)
        place = first + int((1 - chance) * (after - first - 1))  # `random` takes the low chances.
        return sureness < SURE and place <= UNSURE_SHARE * len(self._sorted)
