"""The options that say how a release goes out, which `rollout start` and `deploy` share."""

import inspect
from collections.abc import Callable
from functools import wraps
from typing import Annotated, Any

import typer

from edgefleet.cli.options import AcceptChanges, AcceptSize, GroupName, Select
from edgefleet_common.units import parse_bytes, parse_gate, parse_pairs, parse_seconds


def _gate(meaning: str, **more: Any) -> Any:
    return typer.Option(help=meaning, rich_help_panel="Waves and gates", **more)


def _limit(meaning: str) -> Any:
    return typer.Option(help=meaning, rich_help_panel="What each device holds the release to")


def _read_plan(
    select: Select = None,
    group: GroupName = None,
    accept_changes: AcceptChanges = False,
    accept_size: AcceptSize = False,
    waves: Annotated[str | None, _gate("How far each wave reaches. Default: 1,25%,100%.")] = None,
    soak: Annotated[str | None, _gate("How long each wave is watched. Default: 10m.")] = None,
    min_samples: Annotated[
        int | None, _gate("Requests that each target must answer. Default: 200.")
    ] = None,
    min_labels: Annotated[int | None, _gate("True labels that each target must get.")] = None,
    min_agreement: Annotated[
        float | None, _gate("Shadow in every wave, and agree this well, as 0.9.")
    ] = None,
    gate: Annotated[
        list[str] | None,
        _gate("A threshold, as latency=2 or predictions=off.", metavar="NAME=VALUE"),
    ] = None,
    approve: Annotated[bool, _gate("Wait for `promote` before each further wave.")] = False,
    rollback: Annotated[bool, _gate("Roll back when a gate fails, and not only halt.")] = True,
    max_downloads: Annotated[int | None, _gate("How many devices may download at once.")] = None,
    window: Annotated[
        list[str] | None, _gate("When installs may begin, as 'mon-fri 22:00-04:00'.")
    ] = None,
    timezone: Annotated[
        str | None, _gate("For devices with no timezone label. Default: UTC.")
    ] = None,
    max_latency: Annotated[float | None, _limit("Milliseconds, at the 95th percentile.")] = None,
    max_memory: Annotated[str | None, _limit("For the model's worker, as 300M.")] = None,
    trial: Annotated[str | None, _limit("How long it is watched closely. Default: 10m.")] = None,
    load_timeout: Annotated[str | None, _limit("For building an engine. Default: 1h.")] = None,
    request_timeout: Annotated[str | None, _limit("Longer is a hang. Default: 30s.")] = None,
    reconnect_timeout: Annotated[str | None, _limit("For a new agent. Default: 5m.")] = None,
    stop_then_start: Annotated[
        bool, _limit("Where both releases do not fit, stop the old one first. Requests wait.")
    ] = False,
) -> dict[str, Any]:
    limits = {
        "stop_then_start": stop_then_start or None,
        "latency_ms": max_latency,
        "memory_bytes": parse_bytes(max_memory) if max_memory else None,
        "trial_seconds": optional_seconds(trial),
        "load_seconds": optional_seconds(load_timeout),
        "request_seconds": optional_seconds(request_timeout),
        "reconnect_seconds": optional_seconds(reconnect_timeout),
    }
    return {
        "select": parse_pairs(select or ()),
        "group": group,
        "accept_changes": accept_changes,
        "accept_size": accept_size,
        "waves": waves.split(",") if waves else None,
        "soak_seconds": optional_seconds(soak),
        "min_samples": min_samples,
        "min_labels": min_labels,
        "min_agreement": min_agreement,
        "gates": {
            name.lower(): parse_gate(name.lower(), text)
            for name, text in parse_pairs(gate or ()).items()
        },
        "approve": approve,
        "roll_back": rollback,
        "max_downloads": max_downloads,
        "windows": window,
        "timezone": timezone,
        "limits": {name: value for name, value in limits.items() if value is not None},
    }


def with_plan(command: Callable[..., None]) -> Callable[..., None]:
    """Gives a command these options in place of its `plan` parameter, which gets their values."""
    options = inspect.signature(_read_plan).parameters
    own = [it for it in inspect.signature(command).parameters.values() if it.name != "plan"]

    @wraps(command)
    def run(**given: Any) -> None:
        command(plan=_read_plan(**{name: given.pop(name) for name in options}), **given)

    run.__signature__ = inspect.Signature([*own, *options.values()])  # type: ignore[attr-defined]
    run.__annotations__ = {it.name: it.annotation for it in (*own, *options.values())}
    return run


def optional_seconds(text: str | None) -> float | None:
    return None if text is None else parse_seconds(text)
