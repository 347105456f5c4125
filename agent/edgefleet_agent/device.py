"""One device, put together: what the daemon runs and the offline commands call."""

import logging
import threading
import time
from collections.abc import Callable
from functools import cache, cached_property
from importlib.metadata import entry_points, version
from importlib.util import find_spec
from pathlib import Path
from typing import BinaryIO, NamedTuple

from msgspec.structs import replace

from edgefleet_agent.core import Core, InterruptedWorkError, Settings
from edgefleet_agent.decisions import agent_orders, lifecycle
from edgefleet_agent.decisions.lifecycle import ModelState
from edgefleet_agent.selfupdate.updater import Updater
from edgefleet_agent.shortage import is_shortage
from edgefleet_agent.state.identity import Keystore
from edgefleet_agent.state.journal import State
from edgefleet_agent.status import describe_model
from edgefleet_agent.update.fetcher import UpdateSource
from edgefleet_agent.update.installer import Installer
from edgefleet_agent.update.sources import Downloader
from edgefleet_agent.update.supervisor import ModelSupervisor
from edgefleet_common.errors import EdgefleetError, InputError
from edgefleet_ota.agent_release import this_platform
from edgefleet_ota.assignment import VerifiedAssignment, verify_assignment
from edgefleet_ota.bundle import check_validity, open_bundle
from edgefleet_ota.errors import UnsupportedError
from edgefleet_ota.formats import FEATURES, TEXT, decoder_feature
from edgefleet_ota.manifest import AGENT
from edgefleet_ota.messages import MAX_MODELS, Hello, Installed, ModelStatus, Problem
from edgefleet_ota.trust.client import refresh_root
from edgefleet_ota.trust.envelope import Envelope, Validity, open_envelope
from edgefleet_targets.capabilities import Capabilities
from edgefleet_targets.tasks import DECODER_PLUGINS

log = logging.getLogger(__name__)


@cache  # The scan reads every installed package, and a simulator enrols thousands of devices.
def _plugin_features() -> frozenset[str]:
    return frozenset(map(decoder_feature, entry_points(group=DECODER_PLUGINS).names))


def make_hello(name: str, labels: dict[str, str], capabilities: Capabilities) -> Hello:
    lacking = set() if find_spec("tokenizers") else {TEXT}
    features, own = tuple(sorted(FEATURES - lacking | _plugin_features())), version("edgefleet")
    return Hello(name, labels, own, features, capabilities, platform=this_platform())


class ModelThreads(NamedTuple):
    keeper: ModelSupervisor
    installer: Installer


class Device:
    """The caller must own the folder."""

    def __init__(self, folder: Path, settings: Settings) -> None:
        self.core = Core(folder, settings)
        self.keystore = Keystore(folder, needed=not self.core.journal.state.models)
        self.supplier = Downloader(self.core, self.keystore)
        self.updater = Updater(self.core, self.supplier)
        self._crews: dict[str, ModelThreads] = {}
        self._started = False
        self._threads: list[threading.Thread] = []
        for name in self.core.journal.state.models:
            self.core.journal.change_model(name, lifecycle.restarted, even_if_unsaved=True)
        self.updater.take_in_setbacks()

    def start(self) -> None:
        self._started = True
        for name in self.core.journal.state.models:
            self.crew(name)
        self.spawn("updater", self.updater.run_once, self.core.wake_installer.listen())

    def crew(self, name: str) -> ModelThreads:
        """Each model has threads of its own, so that a slow download or load holds up no other."""
        with self.core.journal.lock:
            if name not in self._crews:
                crew = self._crews[name] = ModelThreads(
                    ModelSupervisor(self.core, name), Installer(self.core, self.supplier, name)
                )
                if self._started:
                    self.spawn("keeper", crew.keeper.run_once, self.core.wake_keeper.listen())
                    self.spawn(
                        "installer", crew.installer.run_once, self.core.wake_installer.listen()
                    )
            return self._crews[name]

    def spawn(
        self, name: str, work: Callable[[], None], wake: threading.Event, period: float = 1
    ) -> None:
        """Repeat `work` until the device closes. A bug in one round must not end the thread."""

        def repeat() -> None:
            while not self.core.stopping.is_set():
                if wake is not self.core.stopping:
                    wake.clear()
                try:
                    work()
                except InterruptedWorkError:
                    pass
                except Exception as error:
                    if is_shortage(error):
                        log.warning("The %s waits: %s", name, str(error) or "Out of memory.")
                    else:
                        log.exception("The %s failed, and will try again.", name)
                    self.core.stopping.wait(0.25 if is_shortage(error) else 5)
                if not self.core.stopping.is_set():
                    wake.wait(period)

        self._threads.append(thread := threading.Thread(target=repeat, name=name, daemon=True))
        thread.start()

    def close(self) -> None:
        self.core.stopping.set()
        self.core.wake_all()
        for thread in self._threads:
            thread.join(5)
        self.core.spool_metrics()
        for station in self.core.stations.values():
            station.close()
        self.core.journal.catch_up()

    @cached_property
    def _probed(self) -> Hello:
        identity = self.keystore.identity
        return make_hello(
            identity.name,
            identity.labels,
            self.core.settings.probe(self.core.journal.state.stand_in),
        )

    def hello(self) -> Hello:
        return replace(
            self._probed,
            certificate=self.keystore.identity.certificate,
            platform=this_platform() if self.updater.is_able else None,
        )

    def accept(self, envelope: Envelope) -> VerifiedAssignment:
        with self.core.journal.lock:
            fleet, device = self.keystore.trust.fleet, self.keystore.identity.device
            verified = verify_assignment(envelope, fleet, device, self.core.journal.state.serial)
            # Even with a full disk, because it may be an order to leave a bad model.
            self.core.journal.change(lambda state: _assigned(state, verified), even_if_unsaved=True)
            for name in self.core.journal.state.models:
                self.crew(name)
        return verified

    def install_bundle(self, file: Path | BinaryIO) -> tuple[str, Installed]:
        self.keystore.require()
        with open_bundle(file) as bundle:
            letter = bundle.letter_for(self.keystore.identity.device)
            trust = self.keystore.update_trust(lambda trust: refresh_root(trust, bundle))
            validity = open_envelope(bundle.index.validity, trust.fleet, Validity)
            check_validity(validity, trust.time, time.time())
            models = self.accept(letter.assignment).assignment.models.keys() - {AGENT}
            supply = UpdateSource(bundle, lambda *_: validity.issued, is_a_bundle=True)
            for name in sorted(models):
                self.crew(name).installer.install_now(supply)
        if letter.receipt:
            self.core.spool.forget_through(letter.receipt.through)
        name = bundle.index.name
        model = self.core.journal.state.models.get(name, ModelState())
        if model.phase is lifecycle.Phase.SHADOWING and model.staged:
            return name, model.staged
        if model.current is None or model.current.version != bundle.index.version:
            reason = model.failure.message if model.failure else "It is no longer wanted here."
            raise EdgefleetError(f"{name}:{bundle.index.version} is not installed. {reason}")
        if model.repair_failure:
            raise EdgefleetError(f"{name} does not load. {model.repair_failure.message}")
        return name, model.current

    def roll_back(self, name: str) -> Installed:
        problem = Problem("rolled_back", "Someone at the device asked.")
        if name == AGENT:
            return self.updater.revert(problem)
        if name not in self.core.journal.state.models:
            raise InputError(f"This device has no model {name!r}. See `edgefleet-agent status`.")
        return self.crew(name).keeper.revert(problem)

    def statuses(self, *, live: bool = True) -> dict[str, ModelStatus]:
        """Without `live`, what is recorded stands in for what is loaded."""
        with self.core.journal.lock:
            statuses = {}
            for name, model in self.core.journal.state.models.items():
                status = describe_model(model, self.core.station(name) if live else None)
                received = status.bytes_received + self.crew(name).installer.unrecorded_bytes
                waits = model.phase is lifecycle.Phase.FETCHING
                delay = self.crew(name).installer.delay if waits else None
                statuses[name] = replace(status, bytes_received=received, delay=delay)
            return statuses


def _assigned(state: State, verified: VerifiedAssignment) -> State:
    assignment, models = verified.assignment, dict(state.models)
    if assignment.serial == state.serial:
        return state
    for name in (models.keys() | assignment.models.keys()) - {AGENT}:
        model = models.get(name, ModelState())
        withdrawn = tuple(sorted({*model.withdrawn, *assignment.withdrawn.get(name, ())}))
        model = lifecycle.ordered(model, assignment.models.get(name, model.order), withdrawn)
        models[name] = lifecycle.taken_back(model, assignment.taken_back.get(name, ()))
    if state.agent or AGENT in assignment.models:
        agent = state.agent or agent_orders.AgentState()
        order = assignment.models.get(AGENT, agent.order)
        state = replace(
            state, agent=agent_orders.ordered(agent, order, assignment.withdrawn.get(AGENT, ()))
        )
    if len(models) + bool(state.agent) > MAX_MODELS:
        raise UnsupportedError(f"A device runs at most {MAX_MODELS} models.")
    return replace(
        state,
        serial=assignment.serial,
        models=models,
        bytes_per_second=assignment.bytes_per_second,
        benchmark_asked=assignment.benchmark,
    )
