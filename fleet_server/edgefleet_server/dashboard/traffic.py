"""The charts of traffic that several pages show, and the period that they cover."""

from collections.abc import Callable, Mapping, Sequence
from typing import Literal

from edgefleet_common.units import duration
from edgefleet_ota.telemetry import Outcome, percentile
from edgefleet_server.dashboard import formatting
from edgefleet_server.dashboard.charts import Chart, Values
from edgefleet_server.domain.stats import Stats, mean_bin
from edgefleet_server.monitoring.rollups import DAY, HOUR
from edgefleet_server.monitoring.series import Frame

Period = Literal["15m", "1h", "24h", "7d", "30d"]
PERIODS: dict[Period, int] = {"15m": 900, "1h": HOUR, "24h": DAY, "7d": 7 * DAY, "30d": 30 * DAY}

Steps = Sequence[Stats]
_CAUSES = {
    Outcome.FAILED: "Model failed",
    Outcome.BUSY: "Queue full",
    Outcome.UNAVAILABLE: "Not loaded",
    Outcome.ABANDONED: "Caller gave up",
}


def period_for(age: float) -> Period:
    """Chooses the period to chart: a day, unless there is much less to show."""
    return "15m" if age < 900 else "1h" if age < 3 * HOUR else "24h"


def frame_of(period: Period, now: float) -> Frame:
    return Frame.covering(now - PERIODS[period], now, now)


def error_rate(stats: Stats) -> float | None:
    """Returns the share of requests that callers got no answer to."""
    return stats.unanswered / stats.calls if stats.calls else None


def failure_rate(stats: Stats) -> float | None:
    """Returns the share of a release's own runs that failed, as the gates see it."""
    return stats.errors / stats.requests if stats.requests else None


def usual_charts(frame: Frame, steps: Steps) -> list[Chart]:
    shares = {"p95": 0.95, "Median": 0.5}
    latency = {name: [percentile(it.latency, at) for it in steps] for name, at in shares.items()}
    got = {
        "Answered": _got(steps, Outcome.ANSWERED),
        "Bad input": _got(steps, Outcome.BAD_INPUT),
        "Errors": [it.unanswered or None for it in steps],
    }
    causes = {
        name: [
            (count or 0) / it.calls if it.calls else None
            for count, it in zip(counts, steps, strict=True)
        ]
        for outcome, name in _CAUSES.items()
        if any(counts := _got(steps, outcome))
    }
    shown = {name: counts for name, counts in got.items() if any(counts) or name == "Answered"}
    return [
        _requests(frame, shown),
        Chart("Latency", frame, latency, formatting.milliseconds),
        _shares("Errors", frame, causes or {"Latest": list(map(error_rate, steps))}),
        *_token_charts(frame, {"Latest": steps}),
    ]


def _token_charts(frame: Frame, sides: Mapping[str, Steps]) -> list[Chart]:
    if not any(it.endings for steps in sides.values() for it in steps):
        return []
    first = _each(sides, lambda it: percentile(it.first_token, 0.5))
    rates = _each(sides, lambda it: it.tokens_per_second)
    cut_off = _each(sides, lambda it: it.cut_off / it.ended if it.ended else None)
    return [
        Chart("Time to the first token, median", frame, first, formatting.milliseconds),
        Chart("Tokens a second", frame, rates, formatting.number),
        _shares("Answers cut off", frame, cut_off),
    ]


def compared_charts(frame: Frame, sides: Mapping[str, Steps]) -> list[Chart]:
    p95 = _each(sides, lambda it: percentile(it.model_latency, 0.95))
    confidence = _each(
        sides, lambda it: (mean_bin(it.confidence) + 0.5) / 10 if it.confidence else None
    )
    few = "It needs 20 answers from a device."
    sureness = Chart(
        "Mean confidence", frame, confidence, formatting.percent, least_top=1, empty=few
    )
    return [
        _requests(frame, _each(sides, lambda it: it.calls or None)),
        Chart("Time in the model, p95", frame, p95, formatting.milliseconds),
        _shares("Errors in the model", frame, _each(sides, failure_rate)),
        *(_token_charts(frame, sides) or [sureness]),
    ]


def _got(steps: Steps, outcome: Outcome) -> Values:
    return [it.by_outcome.get(outcome) or None for it in steps]


def _requests(frame: Frame, counts: Mapping[str, Values]) -> Chart:
    step = {60: "minute", HOUR: "hour", DAY: "day"}.get(frame.step) or duration(frame.step)
    title, shades = f"Requests per {step}", {"Bad input": 1, "Errors": 5}
    return Chart(title, frame, counts, formatting.number, bars=True, least_top=4, shades=shades)


def _shares(title: str, frame: Frame, shares: Mapping[str, Values]) -> Chart:
    return Chart(title, frame, shares, formatting.percent, least_top=0.01)


def _each(
    sides: Mapping[str, Steps], measure: Callable[[Stats], float | None]
) -> dict[str, list[float | None]]:
    return {name: list(map(measure, steps)) for name, steps in sides.items()}
