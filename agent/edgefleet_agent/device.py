"""One device, put together from its parts: what the daemon runs and the offline commands call."""

import shutil
import threading
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from edgefleet_agent.cameras.faults import CameraFaults
from edgefleet_agent.cameras.feeds import Cameras
from edgefleet_agent.decisions import lifecycle
from edgefleet_agent.decisions.conversation import Snapshot
from edgefleet_agent.decisions.device_state import State, assigned, forget_removed, recorded_status
from edgefleet_agent.decisions.settings_trial import status_of
from edgefleet_agent.doctor.doctor import Doctor
from edgefleet_agent.hello import make_hello, with_protection
from edgefleet_agent.monitoring.benchmark import Benchmarks
from edgefleet_agent.monitoring.counts import CountReporter
from edgefleet_agent.monitoring.feedback import LabelFeedback
from edgefleet_agent.monitoring.monitor import Monitor
from edgefleet_agent.outputs.delivery import Outputs
from edgefleet_agent.outputs.store import EventStore
from edgefleet_agent.samples.keeper import Samples
from edgefleet_agent.samples.outgoing import Outgoing
from edgefleet_agent.samples.store import StoreError
from edgefleet_agent.sealer import Sealer
from edgefleet_agent.selfupdate.handover import LauncherLink
from edgefleet_agent.selfupdate.rehearsal import Rehearsal
from edgefleet_agent.selfupdate.updater import AgentUpdater
from edgefleet_agent.serving.call import Served
from edgefleet_agent.serving.dispatcher import Dispatchers
from edgefleet_agent.settings import LiveSettings, Settings
from edgefleet_agent.state.events import Events
from edgefleet_agent.state.folder import SET_ASIDE, make_private
from edgefleet_agent.state.identity import Keystore, vault_of
from edgefleet_agent.state.journal import Journal
from edgefleet_agent.state.sealing.models import SealedModels
from edgefleet_agent.state.sealing.tpm import NO_TPM
from edgefleet_agent.state.slots import Slots
from edgefleet_agent.state.spool import Spool
from edgefleet_agent.threads import StopFlag, Threads, Wakeup
from edgefleet_agent.update.accelerators import Accelerators
from edgefleet_agent.update.controller import ModelController
from edgefleet_agent.update.downloader import Downloader
from edgefleet_agent.update.installer import Installer
from edgefleet_agent.update.prover import Prover
from edgefleet_agent.update.spares import has_other_threads
from edgefleet_agent.update.supervisor import ModelSupervisor
from edgefleet_agent.update.timer import Timer
from edgefleet_common.errors import InputError
from edgefleet_ota.agent_release import this_platform
from edgefleet_ota.assignment import VerifiedAssignment, verify_assignment
from edgefleet_ota.manifest import AGENT
from edgefleet_ota.messages import Hello, Installed, ModelStatus, Problem, Resources
from edgefleet_ota.settings.keys import path_of
from edgefleet_ota.transfer.source import RateLimit
from edgefleet_ota.trust.envelope import Envelope

ON_TRIAL = ("proxy", "threads")  # Beside cameras, the settings that can break something.


class ModelParts(NamedTuple):
    controller: ModelController
    supervisor: ModelSupervisor
    installer: Installer


class Device:
    """Makes the parts of a device and connects them. The caller must hold the folder's lock."""

    def __init__(
        self, folder: Path, settings: Settings, launcher: LauncherLink | None = None
    ) -> None:
        """Only an agent that has a process to itself has a `launcher`, and can be replaced."""
        make_private(folder)
        self.folder, self.launcher = folder, launcher
        self.stopping = stopping = StopFlag()
        self.threads = Threads(stopping)
        self.in_sync = threading.Event()  # The server has answered, and holds no order back.
        self.wake_link, self._wake_monitor = threading.Event(), threading.Event()
        self._wake_installers, self._wake_supervisors = Wakeup(), Wakeup()
        self._wake_settings, self.wake_commands = threading.Event(), threading.Event()
        self._is_wiped = False

        self.journal = journal = Journal(folder, self._wake_all)
        (vault := vault_of(folder, settings.tpm, is_wanted=settings.seal)).repair()
        self.keystore = Keystore(folder, vault, required=not journal.state.models)
        sealed = SealedModels(folder, vault, seals_all=settings.seal_models)
        sealed.memory.clear()
        self.slots = slots = Slots(folder, sealed)
        self.spool = Spool(folder)
        self.events = events = Events(self.spool, self.wake_link.set)

        store = EventStore(folder, device=lambda: self.keystore.identity.name, vault=vault)
        self.outputs = Outputs(store, events, self.threads)
        self.settings = live = LiveSettings(folder, settings, self.keystore, events, self._wake_all)

        self.samples = samples = Samples(folder, live, self.keystore, journal, slots, events)
        self.wake_sender = threading.Event()
        samples.collector.on_kept = self.wake_sender.set
        self.labels = LabelFeedback(samples)
        self.dispatchers = dispatchers = Dispatchers(
            journal,
            self._wake_supervisors.set,
            lambda name: live.now.models.get(name),
            self._on_served,
        )
        self.outgoing = Outgoing(samples, dispatchers)
        faults = CameraFaults(journal, events, self.in_sync)
        counts = CountReporter(
            live,
            self.spool,
            self.in_sync,
            lambda: {name: it.describe() for name, it in self.cameras.feeds.items()},
        )
        self.cameras: Cameras = Cameras(
            live, journal, dispatchers, faults, store, self.threads, counts.add
        )
        self.benchmarks = Benchmarks(journal, dispatchers, slots, events, stopping)
        self.monitor = Monitor(
            folder, live, dispatchers, self.labels, self.spool, self.benchmarks, counts
        )

        self.prover = Prover(
            slots, dispatchers, live, lambda: journal.state.stand_in, Accelerators(journal)
        )
        self._timer = Timer(self.prover, events)
        self.bandwidth = RateLimit(self._rate)  # For downloads and uploads together.
        self.downloader = Downloader(
            slots, self.keystore, self.bandwidth, self._wake_installers.set, events
        )
        rehearsal = Rehearsal(folder, journal, dispatchers, slots, live.now)
        self.updater = AgentUpdater(
            folder,
            journal,
            events,
            self.downloader,
            rehearsal,
            launcher,
            self.in_sync,
            stopping,
            vault,
        )
        stores = live, samples.store, store
        self.sealer = Sealer(
            folder,
            journal,
            self.keystore,
            slots,
            self.updater,
            stores,
            events,
            stopping,
            self._unlock,
        )
        self.doctor = Doctor(
            folder,
            lambda: settings.probe(journal.state.stand_in),
            settings.heartbeat_seconds,
            self._leave_the_cpu,
            self.cameras.problems,
        )
        self._models: dict[str, ModelParts] = {}
        self._adding, self._is_started = threading.Lock(), False
        journal.change(partial(forget_removed, has_files=slots.has_files), even_if_unsaved=True)
        for name in journal.state.models:
            self._controller(name).change(lifecycle.restarted, even_if_unsaved=True)
        self.updater.report_rollbacks()

    def start(self) -> None:
        self._is_started = True
        if (vault := self.keystore.vault).has_key or vault.tpm.address != NO_TPM:
            self.threads.start("sealer", self.sealer.run_once)
        for name in self.journal.state.models:
            self.model(name)
        self.threads.start("updater", self.updater.run_once, self._wake_installers.subscribe())
        self.threads.start(
            "monitor", self.monitor.run_once, self._wake_monitor, self.monitor.period
        )
        collector = self.samples.collector
        self.threads.start("collector", collector.run_once, collector.wake)
        self._follow_outputs()
        self.cameras.follow_settings()
        self.threads.start("settings", self._watch_settings, self._wake_settings)

    def close(self) -> None:
        self.stopping.set()
        self._wake_all()
        self.threads.join()
        self.monitor.spool_metrics()
        for dispatcher in self.dispatchers.all.values():
            dispatcher.close()
        self.samples.inspector.stop_if_idle(0)
        self.slots.sealed.memory.clear()
        self.journal.flush()
        self.settings.flush()

    def model(self, name: str) -> ModelParts:
        """A model's parts. Each model has its own threads, so a slow load holds up no other."""
        with self._adding:
            if name not in self._models:
                model, prover = self._controller(name), self.prover
                supervisor = ModelSupervisor(model, prover, self.stopping)
                installer = Installer(
                    model,
                    self.slots,
                    self.downloader,
                    prover,
                    self._timer,
                    self.samples,
                    self.stopping,
                )
                self._models[name] = ModelParts(model, supervisor, installer)
                if self._is_started:
                    start = self.threads.start
                    start("supervisor", supervisor.run_once, self._wake_supervisors.subscribe())
                    start("installer", installer.run_once, self._wake_installers.subscribe())
            return self._models[name]

    def hello(self) -> Hello:
        now = self.settings.now
        can_seal = self.slots.sealed.is_able
        return replace(
            with_protection(self._probed, self.sealer.protection(), can_seal_models=can_seal),
            capabilities=self.doctor.capabilities,
            checks=self.doctor.results,
            certificate=self.keystore.identity.certificate,
            platform=this_platform() if self.updater.is_enabled else None,
            resources=Resources(self.prover.memory_budget, now.metered, now.threads),
        )

    def accept(self, envelope: Envelope) -> VerifiedAssignment:
        """Verify an assignment and record its orders. The installers take it from there."""
        verified: list[VerifiedAssignment] = []

        def verify_and_apply(state: State) -> State:
            fleet, device = self.keystore.trust.fleet, self.keystore.identity.device
            verified.append(verify_assignment(envelope, fleet, device, state.serial))
            return assigned(state, verified[0])

        # Even with a full disk, because it may be an order to leave a bad model.
        self.journal.change(verify_and_apply, even_if_unsaved=True)
        for name in self.journal.state.models:
            self.model(name)
        return verified[0]

    def accept_settings(self, envelope: Envelope) -> None:
        def is_at_risk(part: str) -> bool:
            path = path_of(part)
            return self.cameras.works(path[1]) if path[0] == "cameras" else part in ON_TRIAL

        if not self.journal.state.retired:
            self.settings.accept(envelope, is_at_risk)
            with suppress(StoreError):  # Before the server hears that they are in force.
                self.samples.collector.follow_settings()

    def roll_back(self, name: str) -> Installed:
        problem = Problem("rolled_back", "Someone at the device asked.")
        if name == AGENT:
            return self.updater.roll_back(problem)
        if name not in self.statuses():
            raise InputError(f"This device has no model {name!r}. See `edgefleet-agent status`.")
        return self.model(name).supervisor.roll_back(problem, to_earlier_version=True)

    def statuses(self) -> dict[str, ModelStatus]:
        """The status of each model, by what really answers."""
        return self.journal.atomically(partial(self._statuses, live=True))

    def snapshot(self, *, live: bool = True) -> Snapshot:
        """What to tell the server. Without `live`, it says what is recorded, not what is loaded."""
        hello, root = self.hello(), self.keystore.trust.root_id

        def read() -> Snapshot:
            statuses, own = self._statuses(live=live), self.updater.status()
            statuses |= {AGENT: own} if own else {}
            is_retired = self._is_wiped and not statuses.keys() - {AGENT}
            serial, settings = self.journal.state.serial, status_of(self.settings.state)
            capture = self.samples.statuses()
            return Snapshot(
                serial, root, hello, hello.digest, statuses, settings, is_retired, capture
            )

        return self.journal.atomically(read)

    def _statuses(self, *, live: bool) -> dict[str, ModelStatus]:
        statuses = {}
        for name, state in self.journal.state.models.items():
            controller, _, installer = self.model(name)
            if state.order.remove and not (
                controller.dispatcher.workers or self.slots.has_files(name)
            ):
                continue
            status = controller.status() if live else recorded_status(state)
            statuses[name] = installer.progress.added_to(status)
        return statuses

    @cached_property
    def _probed(self) -> Hello:
        identity, found = self.keystore.identity, self.doctor.capabilities
        allow_code = self.settings.local.allow_code
        hello = make_hello(identity.name, identity.labels, found, allow_code=allow_code)
        local = replace(self.settings.local.described(), share_inputs=self.samples.may_leave)
        return replace(hello, settings=local)

    def _on_served(self, served: Served) -> None:
        self.labels.remember(served)
        self.samples.collector.offer(served)

    def _unlock(self) -> None:
        """The data key has come."""
        self.settings.unlock()
        self.keystore.unlock()
        for _, supervisor, installer in list(self._models.values()):
            supervisor.try_again_now()
            installer.try_again_now()
        self._wake_all()

    def _follow_outputs(self) -> None:
        is_all = not self.settings.is_locked  # First, or `now` could be older than that.
        self.outputs.follow(self.settings.now.outputs, is_all=is_all)

    def _leave_the_cpu(self) -> None:
        """Has each model that fell back to the CPU try its accelerator again."""
        for name in self.journal.state.models:
            if (active := self.dispatchers.get(name).active) and active.fallback_reason:
                self.model(name).controller.request_repair([])

    def _watch_settings(self) -> None:
        settings, tried = self.settings, self.settings.state
        if self.journal.state.retired and not self._is_wiped:
            if ring := settings.local.log_ring:
                ring.wipe()
            self.outputs.store.wipe()
            self.samples.collector.wipe()
            for aside in self.folder.glob(f"{SET_ASIDE}-*"):
                shutil.rmtree(aside)
            self._is_wiped = settings.wipe() and self.journal.flush() is not None
        self._follow_outputs()
        self.cameras.run_once()
        if not any(
            has_other_threads(active, self.prover.threads_for(name, active.installed))
            for name, dispatcher in self.dispatchers.all.items()
            if (active := dispatcher.active)
        ):
            settings.end_trial("threads", tried)
        settings.flush()

    def _controller(self, name: str) -> ModelController:
        dispatcher = self.dispatchers.get(name)
        return ModelController(dispatcher, self.journal, self.events, self.wake_link.set)

    def _rate(self) -> int | None:
        caps = (self.settings.now.bytes_per_second, self.journal.state.bytes_per_second)
        return min(filter(None, caps), default=None)

    def _wake_all(self) -> None:
        self.wake_link.set()
        self._wake_monitor.set()
        self._wake_settings.set()
        self.wake_commands.set()
        self.wake_sender.set()
        self.samples.collector.wake.set()
        self.outputs.store.on_news.set()
        self._wake_installers.set()
        self._wake_supervisors.set()
