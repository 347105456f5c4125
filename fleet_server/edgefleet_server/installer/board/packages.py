"""Installs the agent and its runtime into an environment of their own."""

from __future__ import annotations

import re
import sys
import tempfile
import venv
import zipfile
from importlib.metadata import distributions
from pathlib import Path
from typing import Any

from edgefleet_server.installer.board.runtimes import (
    EXTRAS,
    GPU_BUILDS,
    PROPRIETARY,
    board_kind,
    choose_proprietary,
    choose_runtime,
)
from edgefleet_server.installer.board.server import Server
from edgefleet_server.installer.board.system import (
    HOME,
    PYTHON,
    InstallError,
    read_text,
    run,
    say,
    succeeds,
)


def install_packages(
    server: Server, wheels: list[dict[str, Any]], more: list[str], accepted: list[str]
) -> None:
    installed, kind = _names(own_packages()), board_kind(Path("/"))
    plan = choose_runtime(kind, {it["name"] for it in wheels}, _names(sys.path), installed)
    extras = ("camera", *plan.extras, *more)
    unwanted = {it for builds in GPU_BUILDS.values() for it in builds} - {plan.gpu_wheel}
    unwanted |= {name for extra, name in EXTRAS.items() if extra not in extras}
    proprietary = choose_proprietary(kind, accepted, installed)
    unwanted |= {package for package, _ in PROPRIETARY.values()} - {*proprietary}
    shared = plan.system_packages or "packages = true" in read_text(HOME / "pyvenv.cfg")
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:  # /tmp may be in memory.
        wanted = [it for it in wheels if it["name"] not in unwanted]
        say(f"Downloading {sum(it['bytes'] for it in wanted) / 1e6:.0f} MB from {server.url}.")
        newest = {it["name"]: server.download(it, Path(folder)) for it in wanted}
        say(f"Installing into {HOME}.")
        venv.create(HOME, system_site_packages=shared, symlinks=True)
        _add_pip(newest.get("pip"))
        pip = (PYTHON, "-m", "pip", "--disable-pip-version-check", "--no-cache-dir")
        # These two by their paths, so that no package of the same name comes from an index.
        gpu = [newest[plan.gpu_wheel]] if plan.gpu_wheel else []
        needs = (f"{newest['edgefleet']}[{','.join(extras)}]", *gpu, *proprietary, plan.numpy)
        command = (*pip, "install", "--only-binary=:all:", "--find-links", folder, *needs)
        try:
            run(*command, "--no-index")
        except InstallError as error:
            say(f"A wheel is missing, so pip will ask its index. {str(error).splitlines()[-1]}")
            run(*command, "--retries=1")
        if _differs_from_installed(own := newest["edgefleet"]):  # pip goes by the version alone.
            run(*pip, "install", "--no-index", "--no-deps", "--force-reinstall", own)
        if kind in GPU_BUILDS and "onnxruntime" in installed and (gpu or plan.system_packages):
            run(*pip, "uninstall", "--yes", "onnxruntime")  # It shares its files with the other.
            if gpu:
                run(*pip, "install", "--no-index", "--no-deps", "--force-reinstall", *gpu)


def own_packages() -> list[str]:
    return [str(HOME / f"lib/python3.{sys.version_info[1]}/site-packages")]


def _differs_from_installed(wheel: Path) -> bool:
    with zipfile.ZipFile(wheel) as archive:
        code = [it for it in archive.namelist() if it.endswith((".py", ".so"))]
        return not any(
            all(
                (path := Path(site, it)).is_file() and path.read_bytes() == archive.read(it)
                for it in code
            )
            for site in own_packages()
        )


def _add_pip(wheel: Path | None) -> None:
    if succeeds(PYTHON, "-c", "import pip"):
        return
    if wheel:
        run(PYTHON, wheel / "pip", "install", "--no-index", "--no-cache-dir", wheel)
    elif not succeeds(PYTHON, "-m", "ensurepip", "--default-pip"):
        raise InstallError("There is no pip. Add its wheel to the server, or install python3-venv.")


def _names(folders: list[str]) -> set[str]:
    found = (str(it.metadata["Name"]) for it in distributions(path=folders))
    return {re.sub(r"[-_.]+", "-", it).lower() for it in found}
