"""Formats the report's figures as text, for both the terminal and the page."""

from edgefleet_builder.report import ArtifactReport, Report
from edgefleet_common.wording import name_some

Table = tuple[tuple[str, ...], list[tuple[str, ...]]]  # Headings, rows.

NAMED_LAYERS = 3
NONE = "-"


def summary_table(report: Report) -> Table:
    source = report.reference
    first = ("source", "", "", f"{source.score:.1f}", "", "", size_text(source.bytes))
    rows: list[tuple[str, ...]] = [first]
    for a in report.artifacts:
        drop = drop_text(a.drop, a.interval) if a.drop is not None and a.interval else NONE
        size = f"{size_text(a.bytes)} {a.bytes / source.bytes:.0%}" if a.bytes else NONE
        score, agreement = (NONE if x is None else f"{x:.1f}" for x in (a.score, a.agreement))
        rows.append((a.target, a.status, a.precision, score, drop, agreement, size))
    return ("Target", "Status", "Type", "Score", "Drop (95%)", "Agree", "Size"), rows


def program_tables(report: Report) -> list[Table]:
    """A generator's figures, each measure of the final answers, and a program's models alone."""
    whole: list[tuple[str, ...]] = [
        (
            a.target,
            it.metric,
            str(it.samples),
            f"{it.reference:.1f}",
            f"{it.score:.1f}",
            drop_text(it.drop, it.interval),
            f"{it.budget:.3g}",
        )
        for a in report.artifacts
        for it in a.measures
    ]
    alone: list[tuple[str, ...]] = [
        (
            a.target,
            name,
            a.precision if a.status == "passed" else a.status,
            NONE if a.score is None else f"{a.score:.1f} {part.reference.metric}",
            drop_text(a.drop, a.interval) if a.drop is not None and a.interval else NONE,
            size_text(a.bytes) if a.bytes else NONE,
            f"{a.performance.p50_ms:.3g}" if a.performance else NONE,
        )
        for name, part in report.parts.items()
        for a in part.artifacts
    ]
    language: list[tuple[str, ...]] = [
        (
            a.target,
            f"{it.bits:.2f}",
            NONE if it.kl_divergence is None else f"{it.kl_divergence:.4f}",
            *(f"{x:.2f}" if x else NONE for x in (it.perplexity, it.source_perplexity)),
            f"{it.prompt_per_second:.0f}",
            size_text(it.memory_bytes),
        )
        for a in report.artifacts
        if (it := a.language)
    ]
    figures = ("Bits", "KL divergence", "Perplexity", "Source's", "Prompt tokens/s", "Needs")
    tables: list[Table] = [
        (("Target", *figures), language),
        (("Target", "Measure", "Samples", "Source", "Score", "Drop (95%)", "Budget"), whole),
        (("Target", "Model", "Type", "Score alone", "Drop (95%)", "Size", "p50 ms"), alone),
    ]
    return [it for it in tables if it[1]]


def speed_table(report: Report) -> Table:
    rate = "Tokens/s by batch" if report.unit == "tokens" else "Samples/s by batch"
    headings = ("Target", "p50 ms", "p95 ms", "p99 ms", rate, "Memory")
    timed = [("source", report.reference.performance)]
    timed += [(a.target, a.performance) for a in report.artifacts]
    return headings, [
        (
            name + "*" * p.stand_in,
            *(f"{ms:.3g}" if ms < 100 else f"{ms:.0f}" for ms in (p.p50_ms, p.p95_ms, p.p99_ms)),
            ", ".join(f"{batch}: {rate:.0f}" for batch, rate in p.throughput.items()),
            size_text(p.memory_bytes),
        )
        for name, p in timed
        if p
    ]


def float_layer_summary(artifact: ArtifactReport) -> str | None:
    layers = artifact.float_layers
    if not layers or artifact.status != "passed":
        return None
    names = name_some([layer.name for layer in layers], NAMED_LAYERS)
    error = sum(layer.error_share or 0 for layer in layers)
    why = f"for causing {error:.0%} of INT8's error" if error else "as in the previous release"
    return (
        f"{artifact.target}: {names} left in float, {why}. "
        f"{artifact.int8_mac_share:.0%} of multiply-adds are INT8."
    )


def drop_text(drop: float, interval: tuple[float, float]) -> str:
    return "{:.1f} ({:.1f} to {:.1f})".format(drop, *interval).replace("-0.0", "0.0")


def size_text(size: int) -> str:
    return f"{size / 1e6:.1f} MB" if size >= 10**6 else f"{size / 1e3:.0f} kB"
