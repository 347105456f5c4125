"""A release's own virtual environment: its wheels in front, and the base's packages behind.

Making one needs no network, pip or compiler, and changes nothing in the base.
"""

import errno
import shutil
import subprocess
import venv
from collections.abc import Sequence
from importlib.metadata import distributions
from pathlib import Path

import msgspec
from packaging.tags import sys_tags
from packaging.utils import canonicalize_name

from edgefleet_agent.decisions.installed_agents import BASE, InstalledAgents
from edgefleet_agent.selfupdate.handover import Base
from edgefleet_agent.shortage import is_shortage
from edgefleet_agent.state.record import Record
from edgefleet_agent.state.slots import Slots
from edgefleet_agent.update.fetcher import SPARE_DISK_BYTES
from edgefleet_common.durable import flush_tree
from edgefleet_ota.agent_release import ENTRY_POINT_GROUP, MAX_UNPACKED_BYTES, UNSEAL
from edgefleet_ota.errors import RejectedError, UnsupportedError
from edgefleet_ota.formats import FORMAT, digest_of_file
from edgefleet_ota.manifest import AGENT
from edgefleet_ota.messages import Installed
from edgefleet_ota.wheels import Wheel, read_wheel

ROOM_FACTOR = 2.5  # Bytecode is somewhat larger than its source.
_BASE_ENTRY_POINTS = {
    "run": "edgefleet_agent.cli",
    "rehearse": "edgefleet_agent.rehearsal_main",
}
_LIST_VERSIONS = (
    "import importlib.metadata as m, json; "
    "print(json.dumps([(str(d.metadata['Name']), str(d.version)) for d in m.distributions()]))"
)


class _Checksums(msgspec.Struct, frozen=True):
    """The checksums of a finished environment."""

    digests: dict[str, str]
    entry_points: dict[str, str] = {}
    format: int = FORMAT


class MissingDependencyError(RejectedError):
    code = "missing_dependency"


class Environment:
    def __init__(self, state_folder: Path, release: Installed, base: Base) -> None:
        self._is_base, self._base = release == BASE, base
        self._folder = Slots(state_folder).folder(AGENT, release) / "environment"
        self._checksums = Record(self._folder / "seal.json", _Checksums)
        self.python = base.python if self._is_base else str(self._folder / "bin/python")

    def module(self, entry_point: str) -> str:
        """The module that this release names for "run" or "rehearse"."""
        checksums = None if self._is_base else self._checksums.load()
        return (checksums.entry_points if checksums else _BASE_ENTRY_POINTS)[entry_point]

    @property
    def can_unseal(self) -> bool:
        if self._is_base:
            return self._base.can_unseal
        checksums = self._checksums.load()
        return checksums is None or UNSEAL in checksums.entry_points  # With none, it never starts.

    def is_whole(self) -> bool:
        if self._is_base:
            return True
        try:
            checksums = self._checksums.load()
            return checksums is not None and all(
                digest_of_file(self._folder / path) == it for path, it in checksums.digests.items()
            )
        except (OSError, RejectedError) as error:
            if is_shortage(error):
                raise
            return False

    def build(self, files: Sequence[Path]) -> None:
        """Build it from wheels. The checksums are written last, so an unfinished build has none."""
        shutil.rmtree(self._folder, ignore_errors=True)
        wheels = [read_wheel(path) for path in files]
        _check_fit(wheels, shutil.disk_usage(self._folder.parent).free)
        venv.create(self._folder, symlinks=True)
        (packages,) = self._folder.glob("lib/python*/site-packages")
        for wheel in wheels:
            wheel.unpack(packages)
        entry_points = _entry_points(packages)
        behind = (f"import site; site.addsitedir({it!a})\n" for it in self._base.sites)
        (packages / "edgefleet-base.pth").write_text("".join(behind))
        self._check_requirements(wheels)
        # Bytecode that Python wrote later would be neither flushed nor checksummed.
        self._run("-m", "compileall", "-qq", "--invalidation-mode=unchecked-hash", str(packages))
        paths = [self._folder / "pyvenv.cfg", *filter(Path.is_file, packages.rglob("*"))]
        digests = {str(it.relative_to(self._folder)): digest_of_file(it) for it in paths}
        flush_tree(self._folder)
        self._checksums.save(_Checksums(digests, entry_points))

    def _check_requirements(self, wheels: Sequence[Wheel]) -> None:
        listing = self._run("-c", _LIST_VERSIONS)
        if listing.returncode:
            raise RejectedError(f"Its Python does not start. {listing.stderr[-300:]}")
        pairs = msgspec.json.decode(listing.stdout.splitlines()[-1], type=list[tuple[str, str]])
        versions = {canonicalize_name(name): it for name, it in reversed(pairs)}  # The first wins.
        for wheel in wheels:
            for needed in wheel.requirements:
                if needed.marker and not needed.marker.evaluate({"extra": ""}):
                    continue
                found = versions.get(canonicalize_name(needed.name))
                if not found or not any(needed.specifier.filter([found], prereleases=True)):
                    raise MissingDependencyError(
                        f"{wheel.name} needs {needed.name}{needed.specifier}, and this device has "
                        f"{found or 'none'}. Pack its wheel with a new release."
                    )

    def _run(self, *arguments: str) -> "subprocess.CompletedProcess[str]":
        command = [self.python, *arguments]
        return subprocess.run(command, capture_output=True, errors="replace", cwd="/")


def all_can_unseal(state_folder: Path, agents: InstalledAgents, base: Base) -> bool:
    """Whether a device could still read sealed data after any rollback of its agent."""
    return all(Environment(state_folder, it, base).can_unseal for it in agents.held)


def _entry_points(packages: Path) -> dict[str, str]:
    found = {
        it.name: it.module
        for distribution in distributions(name="edgefleet", path=[str(packages)])
        for it in distribution.entry_points.select(group=ENTRY_POINT_GROUP)
    }
    if not found.keys() >= _BASE_ENTRY_POINTS.keys():
        raise UnsupportedError(
            "Its wheel does not say how to start it, as those of 0.1.0 do not. Pack a later one."
        )
    return found


def _check_fit(wheels: Sequence[Wheel], free: int) -> None:
    supported = set(sys_tags())
    for wheel in wheels:
        if wheel.tags.isdisjoint(supported):
            raise UnsupportedError(
                f"The wheel of {wheel.name} is for {min(map(str, wheel.tags), default='nothing')}, "
                "which this device cannot run."
            )
    if (size := sum(it.unpacked_bytes for it in wheels)) > MAX_UNPACKED_BYTES:
        raise UnsupportedError(f"Its wheels unpack to over {MAX_UNPACKED_BYTES >> 30} GiB.")
    if (needed := ROOM_FACTOR * size + SPARE_DISK_BYTES) > free:
        message = f"The agent needs {needed / 1e6:.0f} MB of disk, and {free / 1e6:.0f} MB is free"
        raise OSError(errno.ENOSPC, message)
