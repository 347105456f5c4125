"""A light device's models. They go through the agent's own lifecycle, and every release passes."""

import asyncio
from collections.abc import Callable
from pathlib import Path

import msgspec
from msgspec.structs import replace

from edgefleet.simulator.light.downloads import Downloads
from edgefleet_agent.decisions import install, lifecycle
from edgefleet_agent.decisions.device_state import model_assigned, recorded_status
from edgefleet_agent.decisions.lifecycle import ModelState, Phase
from edgefleet_agent.serving.shadow_rules import shadow_rules
from edgefleet_agent.settings import Settings
from edgefleet_common.errors import EdgefleetError
from edgefleet_ota.assignment import Order, Serial, VerifiedAssignment
from edgefleet_ota.errors import TransferError
from edgefleet_ota.formats import FORMAT, decode
from edgefleet_ota.messages import Agreement, Installed, ModelStatus, Problem
from edgefleet_ota.telemetry import Event
from edgefleet_targets.pipeline_spec import Execution

FILE = "light.json"

_EXECUTION = Execution("simulated", "1", "cpu", stand_in=True)


class _Saved(msgspec.Struct, frozen=True):
    serial: Serial = (0, 0)
    models: dict[str, ModelStatus] = {}
    orders: dict[str, Order] = {}
    format: int = FORMAT
    fallbacks: dict[str, tuple[Installed, ...]] = {}

    def record(self, name: str) -> ModelState:
        status, fallbacks = self.models[name], self.fallbacks.get(name, ())
        return ModelState(
            phase=Phase(status.phase),
            order=self.orders[name],
            failure=status.failure,
            bytes_received=status.bytes_received,
            agreement=status.agreement,
            current=status.serving,
            fallbacks=fallbacks,
            proven=tuple(it.version for it in (status.serving, *fallbacks) if it),
        )


class Models:
    def __init__(
        self, folder: Path, downloads: Downloads, on_change: Callable[[Event | None], None]
    ) -> None:
        self._path, self._downloads, self._on_change = folder / FILE, downloads, on_change
        saved = _Saved()
        if self._path.exists():
            saved = decode(self._path.read_bytes(), _Saved, str(self._path))
        self.serial, self.retired = saved.serial, False
        self.statuses: dict[str, ModelStatus] = {}
        self._records: dict[str, ModelState] = {}
        self._installs: dict[str, asyncio.Task[None]] = {}
        for name in saved.models:
            self._set(name, saved.record(name))

    def accept(self, verified: VerifiedAssignment) -> None:
        if (assignment := verified.assignment).serial == self.serial:
            return
        self.serial, self.retired, events = assignment.serial, assignment.retire, []
        for name in self._records.keys() | assignment.models.keys():
            before = self._records.get(name, ModelState())
            model = model_assigned(before, name, assignment)
            self._set(name, model := lifecycle.removed(model, 0) if self.retired else model)
            if model.order != before.order and (task := self._installs.pop(name, None)):
                task.cancel()
            if model.phase is Phase.FETCHING and install.candidates(model)[0] in model.held:
                events.append(self._switch(name, 0))
        self._save()
        for event in events:
            self._on_change(event)

    def start_installs(self, root_version: int) -> None:
        for name, model in self._records.items():
            if model.phase is Phase.FETCHING and name not in self._installs:
                self._installs[name] = asyncio.create_task(self._install(name, root_version))

    def close(self) -> None:
        for task in self._installs.values():
            task.cancel()
        self._save()

    async def _install(self, name: str, root_version: int) -> None:
        before = self._downloads.bytes_received
        while (model := self._records[name]).phase is Phase.FETCHING:
            try:
                await self._downloads.artifact(install.candidates(model)[0].manifest, root_version)
            except TransferError:
                await asyncio.sleep(Settings.reply_timeout_seconds)
            except EdgefleetError as error:
                self._set(name, lifecycle.failed(self._records[name], Problem.of(error)))
                self._on_change(None)
            else:
                self._on_change(self._switch(name, self._downloads.bytes_received - before))

    def _switch(self, name: str, bytes_received: int) -> Event:
        """Take the first candidate through its proof, its comparison and its trial, at once."""
        model = self._records[name]
        new = install.candidates(model)[0]
        old = install.baseline(model, new, old_loads=True)
        if old and (rules := shadow_rules(model.order, old.version)) and rules.needed:
            model = lifecycle.compared(model, Agreement(rules.needed, rules.needed, 1))
        model = lifecycle.switched(lifecycle.step(model, lifecycle.Event.FETCHED), new, None)
        model = lifecycle.try_ended(model, model.order.attempt, bytes_received)
        self._set(name, lifecycle.committed(model) if model.untried else model)
        return Event("switched", f"Serving {new.target}.", name, new.version)

    def _set(self, name: str, model: ModelState) -> None:
        if model.order.remove:
            self._records.pop(name, None)
            self.statuses.pop(name, None)
            return
        execution = _EXECUTION if model.current else None
        self._records[name] = model
        self.statuses[name] = replace(recorded_status(model), execution=execution)

    def _save(self) -> None:
        orders = {name: it.order for name, it in self._records.items()}
        fallbacks = {name: it.fallbacks for name, it in self._records.items()}
        saved = _Saved(self.serial, self.statuses, orders, fallbacks=fallbacks)
        self._path.write_bytes(msgspec.json.encode(saved))
