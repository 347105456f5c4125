"""Formats numbers for pages. One that was not measured is a dash."""

from rich.filesize import decimal

from edgefleet_server.store.tables.registry import Artifact

MISSING = "\N{EN DASH}"


def number(value: float | None) -> str:
    if value is None:
        return MISSING
    return f"{value:,.0f}" if abs(value) >= 100 else f"{round(value, 4):.3g}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def size(count: float | None) -> str:
    return MISSING if count is None else decimal(int(count)).replace(".0 ", " ")


def milliseconds(value: float | None) -> str:
    if value is None:
        return MISSING
    return f"{number(value / 1000)} s" if value >= 10_000 else f"{number(value)} ms"


def percent(share: float | None) -> str:
    if share is None:
        return MISSING
    if 0 < share < 0.0001:
        return "<0.01%"
    return f"{round(100 * share, 2 if abs(share) < 0.01 else 1):g}%"


def celsius(value: float | None) -> str:
    return MISSING if value is None else f"{value:.0f} °C"


def signed(points: float) -> str:
    return f"{points:+.1f}".replace("-", "\N{MINUS SIGN}") if round(points, 1) else "0.0"


def sentence(text: str) -> str:
    return f"{text[:1].upper()}{text[1:].removesuffix('.')}."


def accuracy_change(artifact: Artifact) -> float:
    return artifact.scores.score - artifact.scores.reference
