"""Cameras: their states, counts and snapshots."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from edgefleet.client.http import Document, given, pairs
from edgefleet.client.remote import Remote
from edgefleet_common.durable import AnyPath, write_durably


class Cameras(Remote):
    def cameras(self, name: str) -> list[Document]:
        """A device's cameras, as it last reported them."""
        return list(self._call("GET", "devices", name, "cameras"))

    def counts(
        self,
        *,
        device: str | None = None,
        group: str | None = None,
        select: Mapping[str, str] | None = None,
        camera: str | None = None,
        rule: str | None = None,
        since: float | None = None,
        until: float | None = None,
        step: int | None = None,
    ) -> list[Document]:
        """Each rule's counts, oldest first. A step in which nothing was watched has no row.

        Times are seconds since 1970, and by default the last hour. `step` is in seconds.
        """
        chosen = given(device=device, group=group, select=pairs(select), camera=camera, rule=rule)
        period = given(since=since, until=until, step=step)
        return list(self._call("GET", "counts", params=chosen | period))

    def counts_csv(self, *, select: Mapping[str, str] | None = None, **wanted: Any) -> str:
        """What `counts` gives, as CSV."""
        with self._stream("GET", "counts.csv", params=given(select=pairs(select), **wanted)) as it:
            return it.read().decode()

    def snapshot(
        self, name: str, camera: str, out: AnyPath, *, timeout_seconds: float = 60
    ) -> Document:
        """Write a camera's newest frame as a JPEG file. The device must share its inputs."""
        done = self._command(name, "snapshot", timeout_seconds, camera=camera)
        with self._stream("GET", "devices", name, "commands", done["number"], "file") as reply:
            write_durably(Path(out), reply.read(), private=True)
        return done
