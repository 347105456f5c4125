"""A release of the agent itself: wheels for each platform, under a name that no model may take.

It is published, signed, ordered and reported as a model's release is. A platform is its target.
"""

import platform
import sys
from typing import Annotated, Literal

import msgspec

from edgefleet_ota.formats import FORMAT, Name, decode
from edgefleet_ota.manifest import AGENT, File, Manifest, manifest_path, parse_manifest
from edgefleet_targets.profiles import TargetName

ENTRY_POINTS = "agent-entry-points"  # Its wheel names the modules to start. 0.1.0 assumed them.
ENTRY_POINT_GROUP = "edgefleet.agent"
UNSEAL = "unseal"  # An agent that reads sealed data says so with this entry point.
BASE_VERSION = "base"  # What a device calls the agent that was installed on it by hand.
MAX_WHEELS = 64
MAX_UNPACKED_BYTES = 2 * 2**30


class AgentManifest(msgspec.Struct, frozen=True, kw_only=True):
    format: int = FORMAT
    requires: tuple[str, ...] = ("agent-update", ENTRY_POINTS)
    name: Literal["edgefleet-agent"] = AGENT
    version: Name
    platform: TargetName
    wheels: Annotated[tuple[File, ...], msgspec.Meta(min_length=1, max_length=MAX_WHEELS)]

    def __post_init__(self) -> None:
        if self.version == BASE_VERSION:
            raise ValueError(f"the version {BASE_VERSION!r} is reserved")
        paths = {file.path for file in self.wheels}
        placed = all(it.rpartition("/")[0] == self.platform and it.endswith(".whl") for it in paths)
        if len(paths) != len(self.wheels) or not placed:
            raise ValueError("each wheel needs a path of its own, as PLATFORM/NAME.whl")

    @property
    def path(self) -> str:
        return manifest_path(self.platform)

    @property
    def files(self) -> tuple[File, ...]:
        return self.wheels

    @property
    def published_files(self) -> tuple[File, ...]:
        return self.wheels


AnyManifest = Manifest | AgentManifest


class _Kind(msgspec.Struct):
    wheels: msgspec.Raw = msgspec.Raw()


def parse_any_manifest(data: bytes) -> AnyManifest:
    if decode(data, _Kind, "manifest").wheels:
        return decode(data, AgentManifest, "manifest")
    return parse_manifest(data)


def target_of(manifest: AnyManifest) -> str:
    return manifest.platform if isinstance(manifest, AgentManifest) else manifest.target.name


def platform_name(interpreter: str, architecture: str) -> str:
    """A platform's name, from a wheel's tags, such as cp311 and x86_64."""
    return f"{interpreter}-{architecture}".replace("_", "-").lower()


def this_platform() -> str:
    return platform_name(f"cp{sys.version_info[0]}{sys.version_info[1]}", platform.machine())
