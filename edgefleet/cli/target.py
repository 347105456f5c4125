"""`edgefleet target`: the kinds of hardware that a model can be built for."""

from collections.abc import Iterator
from typing import Annotated

import typer

from edgefleet.cli.console import JsonFlag, emit, out, print_table, printable
from edgefleet_targets.profiles import Target, find_target, known_targets

app = typer.Typer(no_args_is_help=True, help="Explain the kinds of hardware to build for.")


@app.command("list")
def list_targets(as_json: JsonFlag = False) -> None:
    """List the built-in targets, and your own from the folder in EDGEFLEET_TARGETS."""
    targets = sorted(known_targets().values(), key=lambda target: target.name)
    rows = [(t.name, ", ".join(t.precisions), t.description) for t in targets]
    emit(targets, as_json, lambda: print_table(("Target", "Precisions", "For"), rows))


@app.command()
def show(
    name: Annotated[str, typer.Argument(help="A target's name, or a .toml profile.")],
    as_json: JsonFlag = False,
) -> None:
    """Show what a target needs of a device, and the limits that its artifacts keep."""
    target = find_target(name)
    lines = [f"  {what:<16}{value}" for what, value in _facts(target) if value]
    text = map(printable, [f"{target.name}: {target.description}", *lines])
    emit(target, as_json, lambda: out.print(*text, sep="\n"))


def _facts(target: Target) -> Iterator[tuple[str, object]]:
    needs, limits = target.needs, target.limits
    oldest = f" {needs.runtime_version} or later" if needs.runtime_version else ""
    yield "Runtime", f"{target.runtime}{oldest}, on {target.processor}"
    yield "Precisions", ", then ".join(target.precisions)
    yield "Architectures", ", ".join(needs.architectures) or "any"
    yield "CPU features", ", ".join(needs.cpu_features)
    yield "Accelerator", needs.accelerator
    yield "Opset", limits.opset and f"up to {limits.opset}"
    yield "IR version", limits.ir_version and f"up to {limits.ir_version}"
    yield "Shapes", "static" if limits.static_shapes else "the batch may stay open"
    yield "Memory", limits.memory_mb and f"up to {limits.memory_mb} MB"
    yield "Operators", ", ".join(limits.operators)
    yield "Except", ", ".join(limits.unsupported_operators)
    yield "Q/DQ", limits.tensorrt_qdq and "by TensorRT's rules"
    yield "Rank", f"{target.rank} (a device tries the highest that suits it first)"
