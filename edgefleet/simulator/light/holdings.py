"""What a light device says that it runs, and how orders change that. Every release passes."""

import asyncio
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from edgefleet.simulator.light.fetching import Fetching
from edgefleet_agent.serving.shadow_rules import shadow_rules
from edgefleet_agent.settings import Settings
from edgefleet_common.errors import EdgefleetError
from edgefleet_ota.assignment import Assignment, Order, Serial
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


class Holdings:
    def __init__(
        self, folder: Path, fetching: Fetching, changed: Callable[[Event | None], None]
    ) -> None:
        self._path, self._fetching, self._changed = folder / FILE, fetching, changed
        saved = _Saved()
        if self._path.exists():
            saved = decode(self._path.read_bytes(), _Saved, str(self._path))
        self.serial, self.models, self._orders = saved.serial, saved.models, saved.orders
        self._installs: dict[str, asyncio.Task[None]] = {}

    def accept(self, assignment: Assignment) -> None:
        self.serial = assignment.serial
        for name, order in assignment.models.items():
            if order != self._orders.get(name):
                self._orders[name] = order
                if install := self._installs.pop(name, None):
                    install.cancel()
                self._obey(name, order)
        self._save()
        self._changed(None)

    def install_what_is_due(self, root_version: int) -> None:
        for name, model in self.models.items():
            if model.phase == "fetching" and name not in self._installs:
                self._installs[name] = asyncio.create_task(self._install(name, root_version))

    def close(self) -> None:
        for install in self._installs.values():
            install.cancel()
        self._save()

    def _save(self) -> None:
        self._path.write_bytes(msgspec.json.encode(_Saved(self.serial, self.models, self._orders)))

    def _obey(self, name: str, order: Order) -> None:
        before = self.models.get(name, ModelStatus("steady"))
        self.models[name] = replace(
            before, phase="steady", attempt=order.attempt, wanted=order.version, failure=None
        )
        serving = before.serving.version if before.serving else None
        if order.choices and order.version != serving:
            self._change(name, phase="fetching", bytes_received=0, agreement=None)
            if order.version in before.held:
                self._switch(name)

    async def _install(self, name: str, root_version: int) -> None:
        order, before = self._orders[name], self._fetching.bytes_received
        while self.models[name].phase == "fetching":
            try:
                await self._fetching.artifact(order.choices[0].manifest, root_version)
            except TransferError:
                await asyncio.sleep(Settings.reply_timeout_seconds)
            except EdgefleetError as error:
                self._change(name, phase="steady", failure=Problem.of(error))
                self._changed(None)
            else:
                self._change(name, bytes_received=self._fetching.bytes_received - before)
                self._switch(name)

    def _switch(self, name: str) -> None:
        order, old = self._orders[name], self.models[name].serving
        choice, held = order.choices[0], (old.version,) if old and not order.rollback else ()
        rules = shadow_rules(order, old.version) if old else None
        samples = rules.needed if rules else 0
        self._change(
            name,
            phase="steady",
            serving=Installed(order.version or "", choice.target, choice.manifest),
            execution=_EXECUTION,
            previous=held[0] if held else None,
            held=held,
            agreement=Agreement(samples, samples, 1) if samples else None,
        )
        self._changed(Event("switched", f"Serving {choice.target}.", name, order.version))

    def _change(self, name: str, **changes: Any) -> None:
        self.models[name] = replace(self.models[name], **changes)
