"""Keeps what a device knows of its hardware up to date, and runs the checks.

A running agent checks in its own sandbox, so what passes there also works for its models. By itself
it checks only after a change or a failure, because an accelerator's runtime needs much memory.
"""

import os
import pwd
import stat
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path

import msgspec

from edgefleet_agent.config import Config
from edgefleet_agent.decisions.settings_trial import SettingsState
from edgefleet_agent.doctor import checks
from edgefleet_agent.settings import Settings, settings_record, with_secrets
from edgefleet_agent.state.identity import identity_record, is_enrolled
from edgefleet_agent.state.record import Record
from edgefleet_agent.state.sealing.vault import Vault
from edgefleet_common.errors import EdgefleetError
from edgefleet_ota.formats import FORMAT
from edgefleet_ota.messages import CheckResult
from edgefleet_targets.capabilities import Capabilities
from edgefleet_targets.probe import probe

DEVICE_FILES = Path("/dev")
LOOK_SECONDS = 5
PROBE_SECONDS = 60  # At least this long between probes, however often a USB plug comes and goes.
CAMERA_SECONDS = 30  # Or a heartbeat, if that is longer: each change costs a greeting.
SETTLE_SECONDS = 10  # For cameras and the connection, when someone asks just after a start.


class Checkup(msgspec.Struct, frozen=True):
    """The last checks of the hardware, and what the device had then."""

    capabilities: Capabilities
    checks: tuple[CheckResult, ...]
    format: int = FORMAT


class Doctor:
    def __init__(
        self,
        folder: Path,
        probe: Callable[[], Capabilities],
        heartbeat_seconds: float,
        on_new_hardware: Callable[[], None],
        cameras: Callable[[], Mapping[str, str | None]],
    ) -> None:
        self._folder, self._probe, self._on_new_hardware = folder, probe, on_new_hardware
        self._camera_seconds = max(CAMERA_SECONDS, heartbeat_seconds)
        self.cameras = cameras
        self._last: Checkup | None = None
        with suppress(OSError, EdgefleetError):  # It is no reason not to serve.
            self._last = _record(folder).load()
        self._camera_checks: tuple[CheckResult, ...] = ()
        self._found: Capabilities | None = None
        self._files = _device_files()  # Before any model loads.
        self._probing, self._checking = threading.Lock(), threading.Lock()
        self._has_looked, self._probe_due = False, 0.0
        self._cameras_due = time.monotonic() + CAMERA_SECONDS

    @property
    def capabilities(self) -> Capabilities:
        with self._probing:
            if self._found is None:
                self._found = self._probe()
            return self._found

    @property
    def results(self) -> tuple[CheckResult, ...]:
        """What the server is told."""
        return (*(self._last.checks if self._last else ()), *self._camera_checks)

    def run_once(self) -> None:
        """Notices hardware that has come or gone since the last probe."""
        if self._found is None:  # The first probe waits until the models answer.
            return
        with self._checking:
            has_changed = time.monotonic() >= self._probe_due and _device_files() != self._files
            if has_changed:
                self._probe_due = time.monotonic() + PROBE_SECONDS
                self._probe_again()
            if (has_changed or not self._has_looked) and self._is_in_doubt():
                self._check_hardware()
            if has_changed:
                self._on_new_hardware()
            self._has_looked = True
            if time.monotonic() >= self._cameras_due:
                self._check_cameras()

    def examine(self, connection: Callable[[], str]) -> list[CheckResult]:
        """Runs every check now. `connection` gives the state of the link to the server."""
        with self._checking:
            self._probe_again()
            self._check_hardware()
            self._on_new_hardware()  # Someone may have just mended it.
            settled = time.monotonic() + SETTLE_SECONDS
            while time.monotonic() < settled and (
                any(self.cameras().values()) or not checks.check_server(connection()).ok
            ):
                time.sleep(0.2)
            self._check_cameras()
        own = [_check_identity(self._folder), checks.check_server(connection())]
        return [*own, checks.check_disk(self._folder), *self.results]

    def _is_in_doubt(self) -> bool:
        last, found = self._last, self.capabilities
        if last is None:
            return bool(found.hardware.accelerators)
        return (
            last.capabilities.runtimes != found.runtimes
            or last.capabilities.hardware.accelerators != found.hardware.accelerators
            or not all(it.ok for it in last.checks)
        )

    def _probe_again(self) -> None:
        self._files, self._found = _device_files(), self._probe()

    def _check_hardware(self) -> None:
        self._last = _check_and_save(self._folder, self.capabilities)

    def _check_cameras(self) -> None:
        self._cameras_due = time.monotonic() + self._camera_seconds
        self._camera_checks = tuple(checks.check_camera(*it) for it in self.cameras().items())


def become_owner_of(folder: Path) -> None:
    """Root becomes the agent's user, for good."""
    if os.geteuid() == 0 and folder.exists() and (owner := folder.stat()).st_uid != 0:
        os.setgroups([])
        with suppress(KeyError):
            os.initgroups(pwd.getpwuid(owner.st_uid).pw_name, owner.st_gid)
        os.setgid(owner.st_gid)
        os.setuid(owner.st_uid)


def examine_stopped(config: Config, vault: Vault) -> list[CheckResult]:
    """Runs the checks where no agent is running."""
    folder = config.folder
    hardware = _check_and_save(folder, probe(config.stand_in)).checks
    saved = with_secrets(settings_record(folder).load() or SettingsState(), vault)
    in_force = Settings.of(config).under_record(saved).cameras
    cameras = [checks.check_camera(n, checks.camera_problem(it)) for n, it in in_force.items()]
    return [_check_identity(folder), checks.check_disk(folder), *hardware, *cameras]


def _check_identity(folder: Path) -> CheckResult:
    if (identity := identity_record(folder).load()) and is_enrolled(folder):
        return CheckResult("enrolment", True, f"It is enrolled as {identity.name}.")
    advice = "Run `edgefleet-agent enroll`, or name its folder with --state."
    return CheckResult("enrolment", False, f"{folder} holds no enrolled device. {advice}")


def _check_and_save(folder: Path, found: Capabilities) -> Checkup:
    checkup = Checkup(found, tuple(checks.check_hardware(found)))
    with suppress(OSError):
        if is_enrolled(folder):
            _record(folder).save(checkup)
    return checkup


def _record(folder: Path) -> Record[Checkup]:
    return Record(folder / "doctor.json", Checkup)


def _device_files() -> set[tuple[Path, int, int]]:
    """The character devices, with their modes and groups. A driver that loads changes them."""
    found = set()
    for pattern in ("*", "accel/*", "dri/*"):
        for path in DEVICE_FILES.glob(pattern):
            with suppress(OSError):
                about = path.lstat()
                if stat.S_ISCHR(about.st_mode) and not path.name.startswith(("tty", "vcs")):
                    found.add((path, about.st_mode, about.st_gid))
    return found
