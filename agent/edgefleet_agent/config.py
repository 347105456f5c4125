"""The agent's configuration. A flag overrides the environment, which overrides the file."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal
from urllib.parse import urlsplit

import msgspec

from edgefleet_common.errors import InputError
from edgefleet_common.listen import LOOPBACK, is_loopback
from edgefleet_common.toml import convert_table, read_toml, suggestion
from edgefleet_common.units import parse_bytes, parse_seconds
from edgefleet_ota.formats import FORMAT, NAME_PATTERN, NAME_RULE, Name

DEFAULT_FILE = Path("/etc/edgefleet/agent.toml")
PREFIX = "EDGEFLEET_AGENT_"
MAX_CAMERAS = 16
SHORTEST_TOKEN = 16
_PATHS = ("state", "socket", "token_file", "join_token_file")

Quantity = str | float  # A number, or one with its unit.


class Camera(msgspec.Struct, frozen=True, kw_only=True):
    source: str  # /dev/videoN, a URL such as rtsp://, or a video file.
    model: Name
    max_fps: Annotated[float, msgspec.Meta(gt=0)] | None = None
    options: dict[str, str | int] = {}  # For FFmpeg, such as video_size.


class Config(msgspec.Struct, frozen=True, kw_only=True):
    format: Annotated[int, msgspec.Meta(le=FORMAT)] = FORMAT
    state: str = "~/.local/state/edgefleet-agent"
    log_level: Literal["debug", "info", "warning", "error"] = "info"

    host: str = LOOPBACK
    port: int = 8500
    socket: str | None = None
    token_file: str | None = None

    stand_in: str | None = None
    threads: Annotated[int, msgspec.Meta(ge=0, le=1024)] = 0
    memory_budget: Quantity = 0

    metered: bool = False
    heartbeat: Quantity | None = None
    bandwidth: Quantity = 0
    proxy: str | None = None
    summaries: bool = True
    self_update: bool = True

    join_token_file: str | None = None
    name: str | None = None
    labels: dict[str, str] = {}
    cameras: Annotated[dict[str, Camera], msgspec.Meta(max_length=MAX_CAMERAS)] = {}

    @property
    def folder(self) -> Path:
        return _expanded(self.state).absolute()

    @property
    def heartbeat_seconds(self) -> float:
        usual = 900 if self.metered else 30
        return usual if self.heartbeat is None else parse_seconds(str(self.heartbeat))

    @property
    def bytes_per_second(self) -> int | None:
        return parse_bytes(str(self.bandwidth)) or None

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
        convert_table(table["cameras"][name], Camera, path, f"cameras.{name}.")
        if "://" not in camera.source:
            table["cameras"][name]["source"] = str(beside / _expanded(camera.source))
    return table | {key: str(beside / _expanded(table[key])) for key in _PATHS if key in table}


def _read_environment() -> dict[str, Any]:
    kinds = {field.name: field.type for field in msgspec.structs.fields(Config)}
    del kinds["labels"], kinds["cameras"], kinds["format"]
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
    if not 0.1 <= config.heartbeat_seconds <= 86_400:
        raise InputError("The heartbeat is from 0.1s to 1d.")
    if 0 < (config.memory_budget_bytes or 0) < 10**6 or 0 < (config.bytes_per_second or 0) < 100:
        raise InputError(
            "memory_budget and bandwidth are in bytes. Give a unit, as in 500M or 50k."
        )
    for name in config.cameras:
        if not re.fullmatch(NAME_PATTERN, name):
            raise InputError(f"The camera's name {name!r} is not allowed. Use {NAME_RULE}.")
    try:
        proxy = urlsplit(config.proxy or "http://none:1")
        if proxy.scheme != "http" or not proxy.hostname or not proxy.port:
            raise ValueError
    except ValueError:
        raise InputError(
            "The proxy is http://HOST:PORT, or http://USER:PASSWORD@HOST:PORT."
        ) from None
