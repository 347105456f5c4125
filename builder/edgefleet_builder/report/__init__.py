"""The report of a build, written as `report.json` and `report.html` beside the artifacts."""

from typing import Literal

import msgspec

from edgefleet_ota.manifest import DataUsed

FORMAT = 1


class Performance(msgspec.Struct, frozen=True):
    """The speed and memory of the model alone, on one thread of the build machine.

    Preprocessing is not included.
    """

    p50_ms: float
    p95_ms: float
    p99_ms: float
    runs: int
    throughput: dict[str, float]  # Samples a second, by batch size.
    memory_bytes: int  # What loading and running the model added to the process, at its peak.
    method: str
    stand_in: bool  # On a CPU that is not the target's own hardware.


class FloatLayer(msgspec.Struct, frozen=True):
    name: str
    error_share: float | None  # None where the choice came from the previous release.
    weight_share: float
    mac_share: float


class Trial(msgspec.Struct, frozen=True):
    """One recipe that was scored, or that failed."""

    precision: str
    recipe: str
    drop: float | None
    problem: str | None = None
    speedup: float | None = None


class Measure(msgspec.Struct, frozen=True):
    """One score of a program's final answers. The reference is that of its source models."""

    metric: str
    score: float
    reference: float
    interval: tuple[float, float]  # The paired 95% interval of the drop.
    budget: float
    samples: int
    labelled: bool

    @property
    def drop(self) -> float:
        return round(self.reference - self.score, 3)

    @property
    def passed(self) -> bool:
        return self.drop <= self.budget


class Language(msgspec.Struct, frozen=True, kw_only=True):
    """A generator's further figures. Its `Performance` is for each token of an answer."""

    bits: float  # For each weight, on average.
    prompt_per_second: float  # Tokens.
    memory_bytes: int  # That a device needs, with every caller's cache.
    kl_divergence: float | None = None
    perplexity: float | None = None
    source_perplexity: float | None = None


class ArtifactReport(msgspec.Struct, frozen=True, kw_only=True):
    target: str
    status: Literal["passed", "refused"]
    precision: str
    score: float | None = None
    drop: float | None = None
    bytes: int | None = None
    interval: tuple[float, float] | None = None  # The paired 95% interval of the drop.
    agreement: float | None = None
    method: str | None = None
    recipe: str | None = None
    int8_mac_share: float | None = None
    speedup: float | None = None  # Over its float model on one thread, if the search measured it.
    float_layers: tuple[FloatLayer, ...] = ()
    trials: tuple[Trial, ...] = ()
    performance: Performance | None = None
    estimated_ms: float | None = None  # On the target, by its vendor's compiler.
    reason: str | None = None  # Why it was refused.
    notes: tuple[str, ...] = ()
    measures: tuple[Measure, ...] = ()  # Of a program. The first gives the figures above.
    language: Language | None = None


class Reference(msgspec.Struct, frozen=True):
    """The source model's figures, against which each artifact is compared."""

    metric: str
    score: float
    budget: float
    samples: int
    bytes: int
    performance: Performance | None
    warnings: tuple[str, ...] = ()


class PartReport(msgspec.Struct, frozen=True):
    """One model of a program, alone and on the data that it sees."""

    reference: Reference
    artifacts: tuple[ArtifactReport, ...]


class Point(msgspec.Struct, frozen=True, kw_only=True):
    """One model that was tried for `min_speedup`: in float, or as a target's artifact."""

    model: str
    target: str | None = None
    precision: str = "fp32"
    score: float
    drop: float
    speedup: float  # Over the source, on one thread of the build machine.
    estimated: bool = False  # The target's processor was not at hand, so `speedup` is not measured.
    best_speedup: float | None = None  # Of a float model: what plain INT8 would make of it.
    training: str | None = None
    chosen: bool = False


class Tradeoff(msgspec.Struct, frozen=True):
    """Accuracy against time, for all that was tried."""

    min_speedup: float
    source_ms: float  # The least CPU time of one run.
    points: tuple[Point, ...]


class Report(msgspec.Struct, frozen=True, kw_only=True):
    format: int = FORMAT
    name: str
    version: str
    reference: Reference
    artifacts: tuple[ArtifactReport, ...]
    warnings: tuple[str, ...] = ()
    steps: tuple[str, ...] = ()  # With any, the figures above are those of the whole program,
    parts: dict[str, PartReport] = {}  # and these are of each model alone.
    data: dict[str, DataUsed] = {}  # By role.
    tradeoff: Tradeoff | None = None
    reserve_bytes: int | None = None  # Of the source model, where the release holds it to be timed.

    @property
    def passed(self) -> bool:
        return all(artifact.status == "passed" for artifact in self.artifacts)

    @property
    def unit(self) -> str:
        """What its scores count."""
        return "tokens" if any(it.language for it in self.artifacts) else "samples"

    @property
    def remarks(self) -> list[str]:
        """The warnings, refusals and notes to show beside the figures."""
        lines = [f"Warning: {warning}" for warning in self.warnings]
        lines += [
            f'To build on the same {it.samples} samples again: {role} = "{it.source}"'
            for role, it in self.data.items()
            if it.source
        ]
        subjects: dict[str, list[str]] = {}
        for artifact in self.artifacts:
            for note in filter(
                None, (artifact.reason and f"Refused. {artifact.reason}", *artifact.notes)
            ):
                subjects.setdefault(note, []).append(artifact.target)
        lines += [f"{', '.join(targets)}: {note}" for note, targets in subjects.items()]
        if any(a.performance and a.performance.stand_in for a in self.artifacts):
            lines.append("* Timed on this CPU as a stand-in. The target's own speed will differ.")
        return lines
