"""Builds targets on the nodes of a Ray cluster, with one task for each target."""

import logging
import socket
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import msgspec
import ray
from ray.exceptions import RayError, RayTaskError

from edgefleet_builder.artifact import tool_versions
from edgefleet_builder.backends import Recipe
from edgefleet_builder.cache import code_digest
from edgefleet_builder.cluster.packed_job import PackedJob, pack, unpack
from edgefleet_builder.errors import one_line
from edgefleet_builder.job import Job
from edgefleet_builder.report import ArtifactReport
from edgefleet_builder.runner import BuildRunner
from edgefleet_common.errors import EdgefleetError, InputError
from edgefleet_targets.profiles import Target

RETRIES = 3  # After a worker or its node is lost. A build that fails by itself is not repeated.
CONNECT_TRIES = 4
NODE_WAIT_SECONDS = 300  # For a node to take the place of the last one that suited a target.

Places = Mapping[str, Mapping[str, str]]


@dataclass(frozen=True)
class _TargetResult:
    report: ArtifactReport
    files: dict[str, bytes]  # By their paths in the release.


class Cluster:
    def __init__(self, places: Places) -> None:
        self._places = places
        self.check_nodes(list(places))

    def build(
        self,
        job: Job,
        orders: Sequence[tuple[Target, Recipe | None]],
        stage: Path,
        *,
        rebuild: bool,
    ) -> list[ArtifactReport]:
        self.check_nodes([target.name for target, _ in orders])
        job.progress.subject = "cluster"
        packed, tools = ray.put(pack(job, ray.put)), _versions()
        # A process for each target, because the vendors' tools do not give their memory back.
        task: Any = ray.remote(max_calls=1, max_retries=RETRIES)(_build_on_node)
        waiting = {
            task.options(
                name=target.name,
                scheduling_strategy="SPREAD",
                label_selector=dict(self._places.get(target.name, {})),
            ).remote(packed, target, previous, rebuild, tools): target.name
            for target, previous in orders
        }
        reports = {}
        for _ in job.progress.track(orders, "building targets"):
            result = self._next_result(waiting)
            for name, content in result.files.items():
                (stage / name).parent.mkdir(parents=True, exist_ok=True)
                (stage / name).write_bytes(content)
            reports[result.report.target] = result.report
        return [reports[target.name] for target, _ in orders]

    def check_nodes(self, targets: Sequence[str]) -> None:
        """Raises InputError if no node can build a target, because Ray would wait for ever."""
        nodes = ray.nodes()  # type: ignore[no-untyped-call]
        usable = [it for it in nodes if it["Alive"] and it["Resources"].get("CPU", 0) >= 1]
        for name in targets:
            wanted = self._places.get(name, {})
            if not any(wanted.items() <= node["Labels"].items() for node in usable):
                labels = "".join(f" and {key}={value}" for key, value in wanted.items())
                raise InputError(f"No node of the cluster has a CPU{labels}, to build {name}.")

    def _next_result(self, waiting: dict[Any, str]) -> _TargetResult:
        last_available = time.monotonic()
        while not (done := ray.wait(list(waiting), timeout=2)[0]):
            try:
                self.check_nodes(list(waiting.values()))
                last_available = time.monotonic()
            except InputError as error:
                if time.monotonic() > last_available + NODE_WAIT_SECONDS:
                    raise EdgefleetError(f"A node was lost. {error}") from error
        del waiting[done[0]]
        result: _TargetResult = ray.get(done[0])
        return result


@contextmanager
def open_cluster(address: str, places: Places) -> Iterator[Cluster]:
    """Connects to a cluster. Leaving the block ends the tasks that still run."""
    _check_address(address)
    if ray.is_initialized():
        raise InputError("This process is connected to Ray already. Call ray.shutdown() first.")
    try:
        _connect(address)
        yield Cluster(places)
    except (RayError, ConnectionError, RuntimeError) as error:
        cause = error.cause if isinstance(error, RayTaskError) else error
        if isinstance(cause, EdgefleetError):
            raise cause from None
        raise EdgefleetError(f"The cluster at {address} failed: {one_line(str(error))}") from error
    finally:
        ray.shutdown()


def _connect(address: str) -> None:
    """Connects, with retries.

    The head forks a server for each `ray://` client, and a race in gRPC kills some as they start.
    """
    for retries_left in reversed(range(CONNECT_TRIES)):
        try:
            ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
        except ConnectionAbortedError:
            if not retries_left:
                raise
            ray.shutdown()
        else:
            return


def _check_address(address: str) -> None:
    """Checks the address, and that something listens there, before Ray sees it.

    Ray tries a wrong address for many minutes, and takes some words as an order to start a cluster.
    """
    try:
        where = urlsplit(address if "://" in address else f"//{address}")
        if where.scheme not in ("", "ray") or not (where.hostname and where.port):
            raise ValueError
        socket.create_connection((where.hostname, where.port), 10).close()
    except ValueError:
        raise InputError(
            f"{address!r} is not a Ray address. Give ray://HOST:10001, or on a node HOST:6379."
        ) from None
    except OSError as error:
        raise EdgefleetError(f"Cannot reach Ray at {address}: {error}.") from error


def _versions() -> dict[str, str]:
    return tool_versions() | {"Edgefleet's code": code_digest()[:12]}


def _build_on_node(
    packed: PackedJob, target: Target, previous: Recipe | None, rebuild: bool, tools: dict[str, str]
) -> _TargetResult:
    """Builds one target on a node, and returns its files. It is safe to repeat."""
    node = f"{socket.gethostname()} ({ray.get_runtime_context().get_node_id()[:8]})"
    own = _versions()
    if differing := sorted(name for name, _ in tools.items() ^ own.items()):
        name = differing[0]
        raise EdgefleetError(
            f"The Ray node {node} has {name} {own.get(name, 'missing')}, and this machine "
            f"{tools.get(name, 'none')}. Install the same on both, or their bytes would differ."
        )
    with tempfile.TemporaryDirectory(prefix="edgefleet-") as scratch:
        (stage := Path(scratch, "release")).mkdir()
        job = unpack(packed, ray.get, Path(scratch))
        report = BuildRunner(job, stage, rebuild).artifact(target, previous)
        paths = filter(Path.is_file, stage.rglob("*"))
        files = {str(path.relative_to(stage)): path.read_bytes() for path in paths}
    note = f"Built and timed on the Ray node {node}."
    return _TargetResult(msgspec.structs.replace(report, notes=(*report.notes, note)), files)
