"""Makes a release of the agent from wheels, with one artifact for each wheel of Edgefleet."""

import re
import shutil
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

from edgefleet_common.errors import InputError, TooLargeError
from edgefleet_ota.agent_release import MAX_UNPACKED_BYTES, MAX_WHEELS, AgentManifest, platform_name
from edgefleet_ota.errors import MalformedError
from edgefleet_ota.formats import NAME_PATTERN, NAME_RULE, encode_readably
from edgefleet_ota.release import describe_file
from edgefleet_ota.wheels import Wheel, architecture_of, fits, read_wheel, wheel_files

PROJECT = "edgefleet"
_RUNTIME = re.compile(r"onnxruntime.*|openvino|ai-edge-litert|tflite-runtime|tensorrt.*")


def pack_agent(wheels: Iterable[str | Path], out: str | Path) -> list[AgentManifest]:
    """Writes a release of the agent into `out`.

    `wheels` are files, or folders of them. A dependency goes to each platform that can run it.
    """
    found, out = [_read(path) for path in wheel_files(map(Path, wheels))], Path(out)
    agents = [it for it in found if it.name == PROJECT]
    if not agents:
        raise InputError("No wheel is Edgefleet's own. Make one with `pip wheel --no-deps .`.")
    if len(versions := sorted({str(it.version) for it in agents})) > 1:
        raise InputError(f"A release has one version, and these have {' and '.join(versions)}.")
    if not re.fullmatch(NAME_PATTERN, versions[0]):
        raise InputError(f"The version {versions[0]} must be {NAME_RULE}.")
    chosen = {
        platform_name(*kind): [it for it in found if fits(it.tags, *kind)]
        for kind in sorted(set(map(_platform_of, agents)))
    }
    for wheel in found:
        if _RUNTIME.fullmatch(wheel.name):
            raise InputError(
                f"{wheel.path.name} would hide each device's own runtime. Leave it out."
            )
        if not any(wheel in it for it in chosen.values()):
            raise InputError(f"{wheel.path.name} fits none of {', '.join(chosen)}. Leave it out.")
    for platform, its_wheels in chosen.items():
        _check(platform, its_wheels)
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise InputError(f"{out} is in use. Choose a new or empty folder.")
    return [_write(out, versions[0], platform, it) for platform, it in chosen.items()]


def _read(path: Path) -> Wheel:
    try:
        return read_wheel(path)
    except MalformedError as error:
        raise InputError(f"{error} Build or download it again.") from error


def _platform_of(agent: Wheel) -> tuple[str, str]:
    """Returns the interpreter and the architecture that a wheel of the agent is for."""
    kinds = {(tag.interpreter, architecture_of(tag)) for tag in agent.tags}
    interpreter, architecture = min(kinds, default=("", ""))
    if len(kinds) != 1 or not architecture or not re.fullmatch(r"cp3\d+", interpreter):
        raise InputError(
            f"{agent.path.name} is not for one CPython on Linux. Build it on a machine like the "
            "devices, with their Python."
        )
    return interpreter, architecture


def _check(platform: str, wheels: Sequence[Wheel]) -> None:
    name, count = Counter(it.name for it in wheels).most_common(1)[0]
    if count > 1:
        raise InputError(f"{count} wheels of {name} fit {platform}. Keep one.")
    if len(wheels) > MAX_WHEELS or sum(it.unpacked_bytes for it in wheels) > MAX_UNPACKED_BYTES:
        raise TooLargeError(
            f"A platform takes at most {MAX_WHEELS} wheels, and {MAX_UNPACKED_BYTES >> 30} GiB "
            "unpacked. Leave out what the devices already have."
        )


def _write(out: Path, version: str, platform: str, wheels: Sequence[Wheel]) -> AgentManifest:
    (out / platform).mkdir(parents=True)
    files = []
    for wheel in sorted(wheels, key=lambda it: it.name):
        # The same from one release to the next, which is how a device finds a delta's base.
        path = f"{platform}/{wheel.name[:60]}.whl"
        shutil.copyfile(wheel.path, out / path)
        files.append(describe_file(out, path))
    manifest = AgentManifest(version=version, platform=platform, wheels=tuple(files))
    (out / manifest.path).write_bytes(encode_readably(manifest))
    return manifest
