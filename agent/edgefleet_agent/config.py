"""The agent's configuration. A flag overrides the environment, which overrides the file."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import msgspec

from edgefleet_agent.sharing import Sharing
from edgefleet_common.errors import InputError
from edgefleet_common.listen import LOOPBACK, is_loopback
from edgefleet_common.toml import convert_table, read_toml, suggestion
from edgefleet_common.units import parse_bytes
from edgefleet_ota.formats import FORMAT
from edgefleet_ota.settings.keys import Flat, flatten
from edgefleet_ota.settings.values import Quantity, Values, plain, type_of

DEFAULT_FILE = Path("/etc/edgefleet/agent.toml")
PREFIX = "EDGEFLEET_AGENT_"
SHORTEST_TOKEN = 16
_PATHS = ("state", "socket", "token_file", "join_token_file")


class Config(Values, frozen=True, kw_only=True):
    """Beside the values that a server can change too, it has those that protect the site."""

    format: Annotated[int, msgspec.Meta(le=FORMAT)] = FORMAT
    state: str = "~/.local/state/edgefleet-agent"
    hold: tuple[str, ...] = ()  # Keys, or tables of them, that the server cannot change.

    host: str = LOOPBACK
    port: int = 8500
    socket: str | None = None
    token_file: str | None = None

    stand_in: str | None = None
    memory_budget: Quantity = 0

    summaries: bool = True
    share_inputs: bool | None = None  # By default, as it was enrolled.
    sharing: Sharing = msgspec.field(default_factory=Sharing)
    self_update: bool = True
    allow_code: bool = False  # Whether a release's Python steps may run here.
    seal: bool = True  # The identity, secrets and samples, if there is a TPM.
    seal_models: bool = False

    join_token_file: str | None = None
    name: str | None = None
    labels: dict[str, str] = msgspec.field(default_factory=dict)

    @property
    def folder(self) -> Path:
        return _expanded(self.state).absolute()

    @property
    def given(self) -> Flat:
        """The values that a server could change, where they are not the defaults."""
        own = {key: getattr(self, key) for key in Values.__struct_fields__}
        changed = {key: it for key, it in own.items() if it != getattr(Values(), key)}
        return flatten(plain(changed))

    @property
    def memory_budget_bytes(self) -> int | None:
        return parse_bytes(str(self.memory_budget)) or None

    def with_absolute_paths(self) -> "Config":
        """A copy whose paths mean the same from any working folder."""
        paths = {key: str(Path(it).absolute()) for key in _PATHS if (it := getattr(self, key))}
        return msgspec.structs.replace(self, **paths | {"state": str(self.folder)})

    def read_token(self) -> str | None:
        """The token that callers of the local API must show, if any."""
        if self.token_file is None:
            if not is_loopback(self.host):
                raise InputError(f"Listening on {self.host} needs a token. Set token_file.")
            return None
        token = read_secret(Path(self.token_file))
        if len(token) < SHORTEST_TOKEN or not re.fullmatch(r"[!-~]+", token):
            raise InputError(
                f"{self.token_file} must hold one word of {SHORTEST_TOKEN} or more characters."
            )
        return token


def load_config(file: Path | None, flags: Mapping[str, Any]) -> Config:
    """Merge the file, the environment and the `flags` that are settings and not None."""
    named = file or os.environ.get(f"{PREFIX}CONFIG")
    path = Path(named or DEFAULT_FILE)
    table = _read_file(path) if named or path.exists() else {}
    table |= _read_environment()
    table |= {k: v for k, v in flags.items() if k in Config.__struct_fields__ and v is not None}
    config = convert_table(table, Config, Path("The options"))
    _check(config)
    return config


def read_secret(path: Path) -> str:
    try:
        return path.read_text("utf-8-sig").strip()
    except (OSError, UnicodeDecodeError) as error:
        raise InputError(f"Cannot read {path} as UTF-8 text: {error}") from error


def _expanded(path: str) -> Path:
    return Path(os.path.expanduser(path))  # noqa: PTH111 - pathlib raises for an unknown user.


def _read_file(path: Path) -> dict[str, Any]:
    """The file's settings, with each path resolved against the file's folder."""
    table, beside = read_toml(path), path.absolute().parent
    if isinstance(labels := table.get("labels"), dict):  # `line = 3` means the label "3".
        table["labels"] = {key: str(v) if type(v) is int else v for key, v in labels.items()}
    config = convert_table(table, Config, path)
    for name, camera in config.cameras.items():
        if "://" not in camera.source:
            table["cameras"][name]["source"] = str(beside / _expanded(camera.source))
    return table | {key: str(beside / _expanded(table[key])) for key in _PATHS if key in table}


def _read_environment() -> dict[str, Any]:
    kinds = {field.name: field.type for field in msgspec.structs.fields(Config)}
    for key in ("labels", "cameras", "models", "outputs", "capture", "sharing", "hold", "format"):
        del kinds[key]
    values = {}
    for variable, text in os.environ.items():
        key = variable.removeprefix(PREFIX).lower()
        if not variable.startswith(PREFIX) or key == "config" or not text:
            continue
        if key not in kinds:
            raise InputError(f"{variable} is no setting. {suggestion(key, kinds)}")
        try:
            values[key] = msgspec.convert(text, kinds[key], strict=False)
        except msgspec.ValidationError as error:
            raise InputError(f"{variable}: {error}.") from error
    return values


def _check(config: Config) -> None:
    config.check()
    if 0 < (config.memory_budget_bytes or 0) < 10**6:
        raise InputError("memory_budget is in bytes. Give a unit, as in 500M.")
    if config.sharing.blur_model and not config.sharing.blur:
        raise InputError('sharing.blur_model needs the classes too, as in blur = ["person"].')
    if config.seal_models and not config.seal:
        raise InputError("seal_models = true cannot go with seal = false.")
    for key in config.hold:
        try:
            type_of(key, or_table=True)  # A mistyped key would hold nothing.
        except InputError as error:
            raise InputError(f"In hold: {error}") from None
