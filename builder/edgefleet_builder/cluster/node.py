"""What a node does: one target, from a parcel to its files. It is safe to repeat."""

import socket
import tempfile
from dataclasses import dataclass
from pathlib import Path

import msgspec
import ray

from edgefleet_builder.artifact import tool_versions
from edgefleet_builder.backends import Recipe
from edgefleet_builder.cache import code_digest
from edgefleet_builder.cluster.parcel import Parcel, unpack
from edgefleet_builder.report import ArtifactReport
from edgefleet_builder.run import Run
from edgefleet_common.errors import EdgefleetError
from edgefleet_targets.profiles import Target


@dataclass(frozen=True)
class Made:
    report: ArtifactReport
    files: dict[str, bytes]  # By their paths in the release.


def toolset() -> dict[str, str]:
    return tool_versions() | {"Edgefleet's code": code_digest()[:12]}


def build_target(
    parcel: Parcel, target: Target, previous: Recipe | None, rebuild: bool, tools: dict[str, str]
) -> Made:
    node = f"{socket.gethostname()} ({ray.get_runtime_context().get_node_id()[:8]})"
    if differing := sorted(name for name, _ in tools.items() ^ toolset().items()):
        name = differing[0]
        raise EdgefleetError(
            f"The Ray node {node} has {name} {toolset().get(name, 'missing')}, and this machine "
            f"{tools.get(name, 'none')}. Install the same on both, or their bytes would differ."
        )
    with tempfile.TemporaryDirectory(prefix="edgefleet-") as scratch:
        (stage := Path(scratch, "release")).mkdir()
        report = Run(unpack(parcel, ray.get, Path(scratch)), stage, rebuild).artifact(
            target, previous
        )
        paths = filter(Path.is_file, stage.rglob("*"))
        files = {str(path.relative_to(stage)): path.read_bytes() for path in paths}
    note = f"Built and timed on the Ray node {node}."
    return Made(msgspec.structs.replace(report, notes=(*report.notes, note)), files)
