"""Spreads a build's targets over a Ray cluster."""

import logging
import socket
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import ray
from ray.exceptions import RayError, RayTaskError

from edgefleet_builder.backends import Recipe
from edgefleet_builder.cluster.node import Made, build_target, toolset
from edgefleet_builder.cluster.parcel import pack
from edgefleet_builder.errors import one_line
from edgefleet_builder.job import Job
from edgefleet_builder.report import ArtifactReport
from edgefleet_common.errors import EdgefleetError, InputError
from edgefleet_targets.profiles import Target

RETRIES = 3  # After a worker or its node is lost. A build that fails by itself is not repeated.
CONNECT_TRIES = 4
PATIENCE_SECONDS = 300  # For a node to take the place of the last one that suited a target.

Places = Mapping[str, Mapping[str, str]]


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
        parcel, tools = ray.put(pack(job, ray.put)), toolset()
        # A process for each target, because the vendors' tools do not give their memory back.
        task: Any = ray.remote(max_calls=1, max_retries=RETRIES)(build_target)
        waiting = {
            task.options(
                name=target.name,
                scheduling_strategy="SPREAD",
                label_selector=dict(self._places.get(target.name, {})),
            ).remote(parcel, target, previous, rebuild, tools): target.name
            for target, previous in orders
        }
        reports = {}
        for _ in job.progress.track(orders, "building targets"):
            made = self._next(waiting)
            for name, content in made.files.items():
                (stage / name).parent.mkdir(parents=True, exist_ok=True)
                (stage / name).write_bytes(content)
            reports[made.report.target] = made.report
        return [reports[target.name] for target, _ in orders]

    def check_nodes(self, targets: Sequence[str]) -> None:
        """Ray would wait for ever for a node that does not exist."""
        nodes = ray.nodes()  # type: ignore[no-untyped-call]
        able = [it for it in nodes if it["Alive"] and it["Resources"].get("CPU", 0) >= 1]
        for name in targets:
            wanted = self._places.get(name, {})
            if not any(wanted.items() <= node["Labels"].items() for node in able):
                labels = "".join(f" and {key}={value}" for key, value in wanted.items())
                raise InputError(f"No node of the cluster has a CPU{labels}, to build {name}.")

    def _next(self, waiting: dict[Any, str]) -> Made:
        suited = time.monotonic()
        while not (done := ray.wait(list(waiting), timeout=2)[0]):
            try:
                self.check_nodes(list(waiting.values()))
                suited = time.monotonic()
            except InputError as error:
                if time.monotonic() > suited + PATIENCE_SECONDS:
                    raise EdgefleetError(f"A node was lost. {error}") from error
        del waiting[done[0]]
        made: Made = ray.get(done[0])
        return made


@contextmanager
def open_cluster(address: str, places: Places) -> Iterator[Cluster]:
    """Leaving it ends the tasks that still run."""
    _knock(address)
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
    """The head forks a server for each `ray://` client, and a race in gRPC kills some at birth."""
    for retries_left in reversed(range(CONNECT_TRIES)):
        try:
            ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
        except ConnectionAbortedError:
            if not retries_left:
                raise
            ray.shutdown()
        else:
            return


def _knock(address: str) -> None:
    """Ray tries a wrong address for many minutes, and takes some words as an order to start one."""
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
