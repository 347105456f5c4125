"""What operators ask of devices beside releases: settings, commands, and the removal of models."""

import msgspec
from sqlmodel import Field, Index

from edgefleet_ota.assignment import Serial
from edgefleet_ota.commands import LogQuery
from edgefleet_ota.settings.keys import Flat
from edgefleet_server.domain.layers import Difference, Origin, Scope
from edgefleet_server.store.columns import Table, document, large


class SettingsChange(Table, table=True):
    """One edit to the settings of one scope. A scope's settings are its edits that still stand."""

    id: int = Field(default=None, primary_key=True)
    scope: Scope = document(Scope)
    device: str = Field(default="", index=True)  # The scope's again, for SQL.
    given: Flat = document(Flat)  # With no password.
    secrets: str = ""  # The whole values of the keys that may hold one, encrypted.
    removed: tuple[str, ...] = document(tuple[str, ...])
    from_file: bool = False
    differences: tuple[Difference, ...] = document(tuple[Difference, ...])
    who: str
    created: float
    state: str
    reason: str = ""
    waves_sent: int = 0
    wave_began: float = 0
    reaches_all: bool = False  # Its last wave has begun.
    is_settled: bool = Field(default=False, index=True)  # Nothing is left to send or await.


class IssuedSettings(msgspec.Struct, frozen=True):
    serial: Serial
    origins: tuple[Origin, ...]


class SettingsOfDevice(Table, table=True):
    """The settings that one device should have, and how far it has got with them."""

    __table_args__ = (Index("ix_settings_progress", "change", "state"),)

    device: str = Field(primary_key=True, foreign_key="device.id")
    admitted: int = 0  # The last change that reached it in an early wave.
    change: int = 0  # The last that altered them.
    altered: tuple[str, ...] = document(tuple[str, ...], default=())  # The parts that it did.
    digests: dict[str, str] = document(dict[str, str], default={})  # By part.
    plain: Flat = document(Flat, default={})
    secrets: str = ""  # Encrypted to the device's key, as base64.
    problems: dict[str, str] = document(dict[str, str], default={})  # Parts that stay as they are.
    attempt: int = 0
    # The document that it has, and those made since.
    issued: tuple[IssuedSettings, ...] = document(tuple[IssuedSettings, ...], default=())
    state: str = "waiting"
    reason: str = ""


class DeviceCommand(Table, table=True):
    device: str = Field(primary_key=True, foreign_key="device.id")
    number: int = large(primary_key=True)
    action: str
    query: LogQuery = document(LogQuery)
    camera: str = ""
    instance: str  # The run of the agent when it was made.
    who: str
    created: float = Field(index=True)
    expires: float
    state: str = "waiting"
    reason: str = ""


class Removal(Table, table=True):
    """A model was taken off some devices. Only what is started later brings it back to them."""

    id: int = Field(default=None, primary_key=True)
    model: str = Field(index=True)
    scope: Scope = document(Scope)  # With a group's labels as they were, in place of its name.
    after: int  # The model's last rollout at the time.
    created: float
