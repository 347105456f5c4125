"""What can be set on a device, by its own file or by the server, and what the server may not set.

A setting from the server must not make the agent read a local file, run a command or listen.
"""

import re
from collections.abc import Mapping
from functools import cache
from typing import Annotated, Any, Literal, get_args, get_origin
from urllib.parse import urlsplit

import msgspec

from edgefleet_common.errors import InputError
from edgefleet_common.toml import suggestion
from edgefleet_common.units import parse_bytes, parse_seconds
from edgefleet_ota.formats import NAME_PATTERN, NAME_RULE, Name
from edgefleet_ota.settings.capture import Capture
from edgefleet_ota.settings.keys import TABLES, Value, key_of, nest, path_of
from edgefleet_targets.tasks import Tuning
from edgefleet_targets.tracking.scene import Rules

MAX_CAMERAS, MAX_OUTPUTS = 16, 8
MAX_VALUE = 2000
HIDDEN = "***"
MICROPHONE = "alsa://"
# The options of FFmpeg that name no file, program or address.
_OPTIONS = (
    *("analyzeduration", "channel", "framerate", "input_format", "pixel_format", "probesize"),
    *("rtsp_transport", "standard", "video_size"),
    *("ch_layout", "channels", "sample_rate"),
)
_ADDRESSES = (("cameras", "source"), ("outputs", "webhook"), ("outputs", "mqtt"))
_TRANSPORTS = ("tcp", "http", "https")  # The others listen for UDP.
_SOURCE = re.compile(
    r"(rtsps?|https?)://[^\s/?#][!-~]*|libcamera://\d|"
    # ALSA's other names include some that write a file or start a program.
    r"alsa://(default|(sysdefault|hw|plughw|dsnoop)(:(CARD=)?[\w-]+(,(DEV=)?\d+)?)?)|"
    r"/dev/(video\d+|v4l/by-(id|path)/\w[\w.:+,@-]*)",
    re.ASCII,
)
# A stream can name further addresses, as a playlist does. These keep FFmpeg from following them
# to a file or a listening socket.
CONFINING_OPTIONS = {
    "protocol_whitelist": "http,https,tcp,tls,crypto",
    "format_whitelist": "rtsp,mpjpeg,mjpeg,jpeg_pipe,image2,hls,mpegts,mov,flv,matroska,h264,hevc,"
    "wav,mp3,aac,ogg,flac",
}
_PATH_SECRET = re.compile(r"(?<==)[^&;/]+|(?<=/)(?=[\w-]*\d)[\w-]{16,}|(?<=\?)[^=&]+$")

Quantity = str | float  # A number, or one with its unit.


class Camera(Rules, frozen=True, kw_only=True):
    source: str  # /dev/videoN, alsa://NAME, a URL such as rtsp://, or a file.
    model: Name
    enabled: bool = True
    listen: bool = False  # Whether it takes the source's sound, in place of its pictures.
    max_fps: Annotated[float, msgspec.Meta(gt=0, le=10_000)] | None = None
    options: dict[str, str | int] = msgspec.field(default_factory=dict)  # FFmpeg's.
    hardware_decoder: bool = True  # Whether to try the board's.
    keep_pictures: Quantity = 0  # The bytes of its events' pictures that stay on the device.

    @property
    def listens(self) -> bool:
        return self.listen or bool(self.sounds) or self.source.startswith(MICROPHONE)

    @property
    def picture_bytes(self) -> int:
        return parse_bytes(str(self.keep_pictures))

    def check(self) -> None:
        super().check()
        if self.listens and (self.lines or self.zones or self.picture_bytes):
            raise InputError(
                "A source of sound has no lines, zones or pictures. For those, name it again as "
                "another camera."
            )
        if not (self.picture_bytes == 0 or 10**5 <= self.picture_bytes <= 10**10):
            raise InputError("keep_pictures is from 100k to 10G. Give a unit, as in 200M.")


class Output(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """Where the cameras' events go."""

    webhook: str | None = None
    mqtt: str | None = None
    topic: str = "edgefleet/events"
    enabled: bool = True

    def check(self, name: str) -> None:
        schemes = ("http", "https") if self.webhook else ("mqtt", "mqtts")
        try:
            address = urlsplit(text := self.webhook or self.mqtt or "")
            host, _ = (address.hostname or "").encode("idna"), address.port
            is_sound = host and address.scheme in schemes and re.fullmatch(r"[!-~]+", text)
        except ValueError:
            is_sound = False
        if not is_sound or (self.webhook and self.mqtt):
            raise InputError(
                f"The output {name} needs one address with no spaces: a webhook that starts with "
                "http:// or https://, or an mqtt that starts with mqtt:// or mqtts://."
            )
        if not (re.fullmatch(r"[^$+#][^+#]{0,200}", self.topic) and self.topic.isprintable()):
            raise InputError(f"The topic of {name} cannot be empty, start with $, or hold + or #.")


class Values(msgspec.Struct, frozen=True, kw_only=True):
    log_level: Literal["debug", "info", "warning", "error"] = "info"
    threads: Annotated[int, msgspec.Meta(ge=0, le=1024)] = 0
    metered: bool = False
    heartbeat: Quantity | None = None
    bandwidth: Quantity = 0
    proxy: str | None = None
    cameras: dict[str, Camera] = {}
    models: dict[str, Tuning] = {}
    outputs: dict[str, Output] = {}
    capture: dict[str, Capture] = {}  # By model.

    @property
    def heartbeat_seconds(self) -> float:
        usual = 900 if self.metered else 30
        return usual if self.heartbeat is None else parse_seconds(str(self.heartbeat))

    @property
    def bytes_per_second(self) -> int | None:
        return parse_bytes(str(self.bandwidth)) or None

    def check(self) -> None:
        """Raises InputError for what the types alone let through."""
        if not 0.1 <= self.heartbeat_seconds <= 86_400:
            raise InputError("The heartbeat is from 0.1s to 1d.")
        if 0 < (self.bytes_per_second or 0) < 100:
            raise InputError("The bandwidth is in bytes a second. Give a unit, as in 50k.")
        if len(self.cameras) > MAX_CAMERAS or len(self.outputs) > MAX_OUTPUTS:
            raise InputError(
                f"A device has at most {MAX_CAMERAS} cameras and {MAX_OUTPUTS} outputs."
            )
        for name, camera in self.cameras.items():
            _check_names("camera", [name])
            _check_names("rule", camera.rule_names)
            camera.check()
        for name, output in self.outputs.items():
            _check_names("output", [name])
            output.check(name)
        for name, capture in self.capture.items():
            _check_names("model", [name])
            capture.check()
        try:
            proxy = urlsplit(self.proxy or "http://none:1")
            if proxy.scheme != "http" or not proxy.hostname or not proxy.port:
                raise ValueError
        except ValueError:
            raise InputError(
                "The proxy is http://HOST:PORT, or http://USER:PASSWORD@HOST:PORT."
            ) from None


def read_values(flat: Mapping[str, Value]) -> Values:
    """Keys for a camera with no source are left out: they are meant for devices that have it."""
    table = nest(flat)
    table["cameras"] = {name: it for name, it in table.get("cameras", {}).items() if "source" in it}
    for name, camera in table["cameras"].items():
        if "model" not in camera:
            raise InputError(f"The camera needs {key_of(('cameras', name, 'model'))} too.")
        for kind, needed in (("lines", "points"), ("zones", "points"), ("sounds", "classes")):
            for rule in (key for key, it in camera.get(kind, {}).items() if needed not in it):
                raise InputError(
                    f"The rule needs {key_of(('cameras', name, kind, rule, needed))} too."
                )
    (values := msgspec.convert(table, Values)).check()
    return values


def type_of(key: str, *, or_table: bool = False) -> Any:
    """The type of a key's value. Raises InputError if the server cannot set such a key."""
    kind: Any = Values
    for at, word in enumerate(path := path_of(key)):
        if get_origin(kind) is dict:
            kind = get_args(kind)[1]
        elif not hasattr(kind, "__struct_fields__"):
            raise InputError(f"{key_of(path[:at])} takes a value, and has no keys under it.")
        elif (found := (known := _fields(kind)).get(word)) is None:
            raise InputError(
                f"{key} is not a setting that a server can give. {suggestion(word, known)}"
            )
        else:
            kind = found
    if not or_table and (get_origin(kind) is dict or hasattr(kind, "__struct_fields__")):
        raise InputError(f"{key} is a table. Name a key under it.")
    if path[0] in TABLES:
        _check_names("model" if path[0] == "capture" else path[0][:-1], list(path[1:2]))
    return kind


def checked(key: str, value: object) -> Value:
    """A value from the server in its own type. No error quotes a secret."""
    kind, path = type_of(key), path_of(key)
    if len(str(value)) > MAX_VALUE:
        raise InputError(f"{key} takes up to {MAX_VALUE} characters.")
    try:
        typed: Value = plain(msgspec.convert(value, kind, strict=not isinstance(value, str)))
    except msgspec.ValidationError as error:
        raise InputError(f"{key}: {str(error).replace(' | null', '')}.") from None
    if typed is None:
        raise InputError(f"{key} cannot be null. Unset it instead.")
    if path[0] not in TABLES:
        Values(**{path[0]: typed}).check()  # type: ignore[arg-type]
    elif path[0] == "cameras":
        _check_camera(key, path[2:], str(typed))
    return typed


def plain(value: object) -> Any:
    """As it would come back from JSON, so that it compares equal after a journey."""
    return msgspec.json.decode(msgspec.json.encode(value))


def is_secret(key: str) -> bool:
    """Whether its value may hold a password."""
    path = path_of(key)
    return path[0] in ("proxy", "secrets") or (path[0], *path[2:]) in _ADDRESSES


def shown(key: str, value: Value) -> Value:
    """A value without its passwords: the login of a URL, and whatever in it looks like a token."""
    if not is_secret(key):
        return value
    if path_of(key)[0] == "secrets":
        return HIDDEN
    scheme, slashes, rest = str(value).partition("://")
    if not slashes:
        return value
    login, at, address = rest.rpartition("@")
    if "=" in login and ":" not in login.partition("/")[0]:  # That @ is in a query's value.
        login, at, address = "", "", rest
    elif "=" in login and "/" in login:  # It could be either.
        address = HIDDEN
    user = f"{login.partition(':')[0]}:" if ":" in login and "/" not in login else ""
    return f"{scheme}://{f'{user}{HIDDEN}@' if at else ''}{_PATH_SECRET.sub(HIDDEN, address)}"


def is_safe_option(name: str, value: object) -> bool:
    allowed = value in _TRANSPORTS if name == "rtsp_transport" else name in _OPTIONS
    return allowed and bool(re.fullmatch(r"\w[\w./:-]{0,31}", str(value), re.ASCII))


def _check_names(what: str, names: list[str]) -> None:
    for name in names:
        if not re.fullmatch(NAME_PATTERN, name):
            raise InputError(f"The {what}'s name {name!r} is not allowed. Use {NAME_RULE}.")


def _check_camera(key: str, path: tuple[str, ...], text: str) -> None:
    if path == ("source",) and not _SOURCE.fullmatch(text):
        raise InputError(
            f"{key} must be an rtsp, rtsps, http or https address with no spaces, or a camera such "
            "as /dev/video0 or libcamera://0, or a microphone such as alsa://plughw:1,0. Only its "
            "own agent.toml can name anything else."
        )
    if path[0] == "options" and not is_safe_option(path[1], text):
        raise InputError(
            f"A server cannot give {key} that value. It can set {', '.join(_OPTIONS)}, each to one "
            f"word, and rtsp_transport only to {', '.join(_TRANSPORTS)}."
        )


@cache
def _fields(kind: type[msgspec.Struct]) -> dict[str, Any]:
    fields = {it.name: it.type for it in msgspec.structs.fields(kind)}
    return fields | ({"secrets": dict[str, str]} if kind is Values else {})
