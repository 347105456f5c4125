"""The rules that every stored and sent document follows.

A document is JSON with a `format` number. Readers ignore fields that they do not know, so adding
one needs no new number. What a reader must not ignore is named in the document's `requires`.
"""

import hashlib
from collections.abc import Iterable
from functools import cache
from importlib.metadata import entry_points
from pathlib import Path
from typing import Annotated, Any, TypeVar

import msgspec

from edgefleet_ota.errors import MalformedError, UnsupportedError
from edgefleet_targets.programs import STEPS
from edgefleet_targets.registry import Registry
from edgefleet_targets.tasks import DECODER_PLUGINS, OUTPUT_FEATURES, TASKS

T = TypeVar("T")

FORMAT = 1
TEXT = "input:text"
ROWS = "input:rows"
CHAT_INPUT = "input:chat"
SOUND = "input:sound"
BATCH = "input:batch"  # The model has a fixed batch above 1, or no batch axis.
PROGRAM = "program"  # The manifest has steps. An agent that ignored them would answer wrongly.
CODE = (
    "code"  # The release holds the user's Python. An agent reports it only if its file allows it.
)
STAND_IN_RUNTIME = "stand-in-runtime"  # If the accelerator fails, another runtime takes over.
COMPARE = "compare"  # The agent holds a release against the one that it replaces.
REMOTE = "remote"  # The agent takes settings and commands, and can remove models and retire.
CAPTURE = "capture"  # The agent keeps samples, and tests a candidate on the labelled ones.
DECRYPT = "encrypted-bundles"
SEALED = "sealed"  # The model is stored encrypted. An agent reports it only if its TPM works.
# How a feature starts, for each group of entry points. The plugin's name for it follows. Running
# the model needs that plugin, and reading its manifest does not.
_PLUGIN_PREFIXES = {
    DECODER_PLUGINS: "decoder:",
    TASKS.group: "task-plugin:",
    STEPS.group: "step-plugin:",
}
PLUGIN_FEATURES = tuple(_PLUGIN_PREFIXES.values())
FEATURES = frozenset(
    {
        *(f"task:{task}" for task in TASKS.builtin),
        *(f"step:{step}" for step in STEPS.builtin),
        PROGRAM,
        CODE,
        *OUTPUT_FEATURES,
        TEXT,
        ROWS,
        CHAT_INPUT,
        SOUND,
        BATCH,
        STAND_IN_RUNTIME,
        "shadow",
        COMPARE,
        REMOTE,
        CAPTURE,
        DECRYPT,
        SEALED,
        "agent-update",
        "agent-entry-points",
    }
)
BLOCK_BYTES = 2**20
MAX_WORD = 64

# Names become folders, URL segments and TUF paths, so they hold nothing that needs escaping.
NAME_PATTERN = r"[A-Za-z0-9][A-Za-z0-9._+-]{0,63}"
NAME_RULE = "up to 64 letters, digits and . _ + -, starting with a letter or digit"
Name = Annotated[str, msgspec.Meta(pattern=rf"\A{NAME_PATTERN}\Z")]
Digest = Annotated[str, msgspec.Meta(pattern=r"\A[0-9a-f]{64}\Z")]
Count = Annotated[int, msgspec.Meta(ge=0, le=2**53)]


class _Header(msgspec.Struct):
    format: int = FORMAT
    requires: tuple[str, ...] = ()


def format_field() -> Any:
    """The `format` of a document that leaves out its defaults. This one it still writes."""
    return msgspec.field(default_factory=lambda: FORMAT)


def decode(data: bytes, kind: type[T], what: str) -> T:
    try:
        header = msgspec.json.decode(data, type=_Header)
        if header.format > FORMAT:
            raise UnsupportedError(f"The {what} has format {header.format}. Upgrade Edgefleet.")
        required = (it for it in header.requires if not it.startswith(PLUGIN_FEATURES))
        if missing := missing_features(required, FEATURES):
            raise UnsupportedError(f"The {what} requires {missing}. Upgrade Edgefleet.")
        return msgspec.json.decode(data, type=kind)
    except (msgspec.MsgspecError, UnicodeDecodeError, RecursionError) as error:
        raise MalformedError(f"The {what} is malformed: {error}.") from error


def encode_readably(document: object) -> bytes:
    return msgspec.json.format(msgspec.json.encode(document, order="deterministic")) + b"\n"


def plugin_feature(group: str, name: str) -> str:
    return f"{_PLUGIN_PREFIXES[group]}{name}"[:MAX_WORD]  # The longest that a device can report.


def feature_of(registry: Registry[Any], name: str) -> str:
    """What a manifest requires, to use the class of that name."""
    is_builtin = name in registry.builtin
    return f"{registry.kind}:{name}" if is_builtin else plugin_feature(registry.group, name)


@cache  # The scan reads every installed package, and a simulator enrols thousands of devices.
def installed_plugin_features() -> frozenset[str]:
    entries = (it for group in _PLUGIN_PREFIXES for it in entry_points(group=group))
    return frozenset(plugin_feature(it.group, it.name) for it in entries)


def missing_features(required: Iterable[str], known: Iterable[str]) -> str:
    return ", ".join(sorted(set(required) - set(known)))


def digest_of(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def digest_of_file(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(BLOCK_BYTES):
            digest.update(block)
    return digest.hexdigest()
