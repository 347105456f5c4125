"""Releases of the agent, made from this checkout in a moment, with a fault if asked."""

import sys
import sysconfig
from pathlib import Path
from zipfile import ZIP_DEFLATED, ZipFile

import tomllib

from edgefleet import pack_agent
from tests.support.checkout import DEVICE_PACKAGES, PROJECT

PYTHON = f"cp3{sys.version_info[1]}"
TAG = f"{PYTHON}-{PYTHON}-{sysconfig.get_platform().replace('-', '_')}"
_ABOUT = tomllib.loads((PROJECT / "pyproject.toml").read_text())["project"]
ENTRY_POINTS = _ABOUT["entry-points"]["edgefleet.agent"]

# Each puts a line before some text in a file.
_RUNNING = "edgefleet_agent/daemon.py", "        device.start()\n"
FAULTS = {
    "does not import": ("edgefleet_agent/link/link.py", "import logging\n", "import left_out\n"),
    "wrong answers": (
        "edgefleet_targets/inputs/picture.py",
        "        return self._preprocessor.to_frame(given, pixel_format)\n",
        "        from edgefleet_targets.preprocess.files import decode_picture\n"
        "        given, pixel_format = decode_picture(given), 'bgr'\n",
    ),
    "broken API": (
        "edgefleet_agent/api/routes.py",
        "        return json_reply(reply.document(name))\n",
        "        reply.renamed\n",
    ),
    "another format": (
        "edgefleet_agent/state/record.py",
        "        document = msgspec.json.encode(value)\n",
        "        value = msgspec.to_builtins(value) | {'format': 2}\n",
    ),
    "never reconnects": (
        "edgefleet_agent/link/link.py",
        "        self._device.hello()",
        "        device.stopping.wait()\n",
    ),
    # A rehearsal does not come this far.
    "crashes": (*_RUNNING, "        os._exit(3)\n"),
    "hangs": (*_RUNNING, "        threading.Event().wait()\n"),
    "wrong answers on trial": (
        "edgefleet_agent/serving/worker_main.py",
        "        if load.check_answers:\n",
        "        if 'rehearsal' not in load.release:\n"
        "            first = artifact.manifest.known_answers.cases[0].predictions\n"
        "            program.main.task.decode = lambda *_: list(first)\n",
    ),
    "another format on trial": (
        *_RUNNING,
        "        from edgefleet_agent.state.record import _write\n"
        "        _write(folder / 'identity.json', b'{\"format\": 2}')\n",
    ),
    "waits for a file": (
        "edgefleet_agent/link/link.py",
        "        self._device.hello()",
        "        while not (device.folder / 'go').exists() and not device.stopping.wait(0.05):\n"
        "            pass\n",
    ),
}


def write_wheel(folder, name, version, files, tag=TAG, requires=(), entry_points=None):
    about = f"{name.replace('-', '_')}-{version}"
    metadata = [
        f"Name: {name}",
        f"Version: {version}",
        *(f"Requires-Dist: {it}" for it in requires),
    ]
    Path(folder).mkdir(parents=True, exist_ok=True)
    with ZipFile(path := Path(folder) / f"{about}-{tag}.whl", "w", ZIP_DEFLATED) as wheel:
        for member, data in files.items():
            wheel.writestr(member, data)
        wheel.writestr(
            f"{about}.dist-info/METADATA", "\n".join(["Metadata-Version: 2.1", *metadata])
        )
        wheel.writestr(f"{about}.dist-info/WHEEL", f"Wheel-Version: 1.0\nTag: {tag}\n")
        named = ENTRY_POINTS if entry_points is None else entry_points
        lines = ["[edgefleet.agent]", *map(" = ".join, named.items())]
        wheel.writestr(f"{about}.dist-info/entry_points.txt", "\n".join(lines))
    return path


def make_agent_release(folder, version, fault=None, requires=(), beside=()):
    files = {
        str(path.relative_to(package.parent)): path.read_bytes()
        for package in DEVICE_PACKAGES
        for path in sorted(package.rglob("*"))
        if path.suffix in (".py", ".so", ".toml")
    }
    if fault:
        name, text, line = FAULTS[fault]
        source = files[name].decode()
        assert source.count(text) == 1, f"{name} has changed"
        files[name] = source.replace(text, line + text)
    wheel = write_wheel(folder / "wheels", "edgefleet", version, files, requires=requires)
    pack_agent([wheel, *beside], out := folder / f"agent-{version}")
    return out
