"""Installs Edgefleet's agent on this board, enrols it and starts it. It is safe to repeat."""

# The server hands this file to a board that has nothing else. So it uses only the standard library,
# and an old Python must be able to read it, in order to say that it is too old.
from __future__ import annotations

import argparse
import base64
import grp
import hashlib
import json
import os
import platform
import pwd
import re
import shutil
import ssl
import subprocess
import sys
import tempfile
import venv
import zipfile
from collections.abc import Collection
from contextlib import suppress
from http.client import HTTPException
from importlib.metadata import distributions
from pathlib import Path
from typing import Any, NamedTuple
from urllib.error import HTTPError
from urllib.parse import quote, urlsplit
from urllib.request import Request, getproxies, proxy_bypass, urlopen

USER, SERVICE = "edgefleet", "edgefleet-agent"
# They own the TPM, microphones, cameras and accelerators. CUDA on a Jetson needs the last two.
GROUPS = ("tss", "audio", "video", "render")
HOME = Path("/opt/edgefleet")
PYTHON, AGENT, COPY = HOME / "bin/python", HOME / "bin" / SERVICE, HOME / "installer.py"
COMMAND = Path("/usr/local/bin", SERVICE)  # A link, so that people need not know HOME.
STARTED_WITH = HOME / "started-with"
CONFIG = Path("/etc/edgefleet/agent.toml")
STATE, CACHE = Path("/var/lib", SERVICE), Path("/var/cache", SERVICE)
TOKEN_FILE = STATE / "join-token"  # There the agent can erase it, once it has enrolled.
TPM = Path("/dev/tpmrm0")
UNIT = Path(f"/etc/systemd/system/{SERVICE}.service")
RULES = Path("/etc/udev/rules.d/60-edgefleet.rules")
RULES_TEXT = """\
# Lets Edgefleet's agent use accelerators and the TPM. A rule with a higher number overrides these.
KERNEL=="ethosu[0-9]*", GROUP="video", MODE="0660"
KERNEL=="kfd|rknpu|fastrpc-cdsp", GROUP="render", MODE="0660"
SUBSYSTEM=="accel", GROUP="render", MODE="0660"
KERNEL=="tpmrm[0-9]*", GROUP="tss", MODE="0660"
"""
NODES = ("ethosu*", "kfd", "rknpu", "fastrpc-cdsp", "accel/*", "tpmrm*")
# The builds of ONNX Runtime that can use each kind of board, best first.
GPU_BUILDS = {
    "jetpack-6": ("onnxruntime-gpu",),
    "nvidia": ("onnxruntime-gpu",),
    "amd": ("onnxruntime-migraphx", "onnxruntime-rocm"),
}
# The large wheels that only an extra needs.
EXTRAS = {"onnxruntime": "onnxruntime", "openvino": "openvino", "litert": "ai-edge-litert"}
# By kind of board: its NPU's runtime, and the terms that its owner must first accept.
PROPRIETARY = {
    "rockchip": (
        "rknn-toolkit-lite2",
        "https://github.com/airockchip/rknn-toolkit2/blob/master/LICENSE",
    ),
    "qualcomm": (
        "onnxruntime-qnn",
        "Qualcomm's AI Stack License, which comes with its AI Runtime SDK",
    ),
}
NO_CHECK_TIME = 0x200000  # OpenSSL's flag. A new board has no clock.


class InstallError(Exception):
    pass


class Plan(NamedTuple):
    """How a board gets its runtime."""

    extras: tuple[str, ...] = ()
    gpu_wheel: str | None = None  # A build of ONNX Runtime, from the server.
    system_packages: bool = False
    numpy: str = "numpy"


def board_kind(root: Path) -> str:
    release, chip = (
        _read(root / "etc/nv_tegra_release"),
        _read(root / "proc/device-tree/compatible"),
    )
    drivers = {it.resolve().name for it in root.glob("sys/class/accel/accel*/device/driver")}
    kinds = {
        "jetpack-6": release.startswith("# R36"),
        "nvidia": release or "tegra" in chip or (root / "proc/driver/nvidia/version").exists(),
        "imx93": "fsl,imx93" in chip or (root / "dev/ethosu0").exists(),
        "intel-npu": "intel_vpu" in drivers,
        "amd": (root / "dev/kfd").exists(),
        "intel-gpu": any(root.glob("etc/OpenCL/vendors/intel*.icd")),  # Its driver is installed.
        "rockchip": any(root.glob("sys/bus/platform/drivers/RKNPU/*.npu")),
        "qualcomm": any(root.glob("dev/fastrpc-cdsp*")),
    }
    return next((kind for kind, is_it in kinds.items() if is_it), "cpu")


def choose_runtime(
    kind: str, offered: Collection[str], system: Collection[str], installed: Collection[str]
) -> Plan:
    """Chooses by the names of the packages on the server, in the system and in HOME."""
    if kind == "imx93":  # Only the image's own runtime matches its delegate.
        return Plan(system_packages=True)
    builds = GPU_BUILDS.get(kind, ())
    numpy = (
        "numpy<2" if kind == "jetpack-6" else "numpy"
    )  # Its builds need that, and do not say so.
    extras = ("openvino",) if kind in ("intel-npu", "intel-gpu") else ()
    if wheel := next((it for it in builds if it in offered), None):
        return Plan(gpu_wheel=wheel, numpy=numpy)
    # The extra would overwrite another build. Qualcomm's package is a plugin, and needs the extra.
    if any(it.startswith("onnxruntime-") and it != "onnxruntime-qnn" for it in installed):
        return Plan(extras, numpy=numpy)
    if any(it in system for it in builds):
        return Plan(system_packages=True, numpy=numpy)
    return Plan((*extras, "onnxruntime"))


def choose_proprietary(
    kind: str, accepted: Collection[str], installed: Collection[str]
) -> list[str]:
    """The packages whose terms were accepted. An image may be for another kind of board."""
    if kind in PROPRIETARY and kind not in accepted and PROPRIETARY[kind][0] not in installed:
        package, terms = PROPRIETARY[kind]
        _say(
            f"This board's NPU stays idle without {package}, which has terms of its own: {terms}. "
            f"If you accept them, run the line again with --accept-terms {kind}."
        )
    return [package for maker, (package, _) in PROPRIETARY.items() if maker in accepted]


class Server:
    """The server that made a token, known by the CA that the token pins."""

    def __init__(self, token: str) -> None:
        try:
            packed = base64.urlsafe_b64decode(token.partition(".")[2] + "==")
            self.url, self._secret, pinned, *_ = json.loads(packed)
        except (ValueError, TypeError):
            raise InstallError("That is not a whole join token. Copy the line again.") from None
        unchecked = ssl._create_unverified_context()
        with urlopen(
            f"{self.url}/install/v1/authorities/{pinned}", None, 60, context=unchecked
        ) as reply:
            authority = reply.read(2**16)
        if hashlib.sha256(authority).hexdigest() != pinned:
            raise InstallError(f"The server at {self.url} is not the one that made this token.")
        self._tls = ssl.create_default_context(cadata=authority)
        self._tls.verify_flags |= NO_CHECK_TIME

    def open(self, path: str) -> Any:
        request = Request(f"{self.url}/install/v1/{path}")
        request.add_unredirected_header("Authorization", f"Bearer {self._secret}")
        try:
            return urlopen(request, None, 60, context=self._tls)
        except HTTPError as error:
            raise InstallError(json.load(error)["error"]["message"]) from None

    def download(self, wheel: dict[str, Any], folder: Path) -> Path:
        path = folder / Path(wheel["file"]).name
        with self.open(f"wheels/{quote(wheel['file'])}") as reply, path.open("wb") as file:
            shutil.copyfileobj(reply, file)
        if path.stat().st_size != wheel["bytes"]:
            raise InstallError(f"The download of {path.name} was cut short. Run the line again.")
        return path


def install(args: argparse.Namespace) -> int:
    if not shutil.which("systemctl") or not (args.image or Path("/run/systemd/system").is_dir()):
        raise InstallError("This needs a running systemd. To prepare an image, add --image.")
    server = Server(args.token)
    python, machine = f"cp3{sys.version_info[1]}", platform.machine()
    with server.open(f"wheels?python={python}&architecture={machine}") as reply:
        offer = json.load(reply)
    if not offer["can_enrol"] and not (STATE / "identity.json").exists():
        raise InstallError("The join token is used up. Make another with `edgefleet token create`.")
    if all(it["name"] != "edgefleet" for it in offer["wheels"]):
        advice = "Add one with `edgefleet wheel add`."
        raise InstallError(
            f"The server has no wheel of Edgefleet for {python} on {machine}. {advice}"
        )
    _install_packages(server, offer["wheels"], args.extra, args.accept_terms)
    with server.open("script") as reply:
        _write(COPY, reply.read().decode())
    with suppress(OSError):  # Another installation may have the name, or /usr be read-only.
        COMMAND.symlink_to(AGENT)
    if args.image or TPM.exists():
        _add_tpm_tools()
    _add_user()
    _configure(server.url, args.token if args.image else None)
    _write(UNIT, _run(AGENT, "unit"))
    _run("systemctl", "enable", SERVICE)
    if args.image:
        _write(STARTED_WITH, _what_the_service_runs())
        _say("Installed. Each board that boots from this image enrols under a name of its own.")
        return 0
    device = _enrol(args.token, args.name)
    _run("systemctl", "daemon-reload")
    runs = _what_the_service_runs()  # Held against a file, as an earlier line may have been cut.
    _run("systemctl", "start" if runs == _read(STARTED_WITH) else "restart", SERVICE)
    _write(STARTED_WITH, runs)
    _say("The agent is running. Checking this board:")
    status = subprocess.run([AGENT, "doctor", "--state", STATE], cwd="/").returncode
    _check_membership(server, device)  # Late, as a restored server must first hear from it.
    if status:
        _say(f"It is installed and enrolled. Mend what failed, and run `{AGENT} doctor` as root.")
    return status


def uninstall(purge: bool) -> int:
    if UNIT.exists():
        _try("systemctl", "disable", SERVICE)
        _try("systemctl", "stop", SERVICE)
    for file in (UNIT, RULES, *([CONFIG] if purge else [])):
        file.unlink(missing_ok=True)
    if COMMAND.is_symlink() and COMMAND.readlink() == AGENT:
        COMMAND.unlink()
    _try("systemctl", "daemon-reload")
    for folder in (CACHE, *([STATE] if purge else []), HOME):
        if folder.exists():
            shutil.rmtree(folder)
    if purge:
        _try("userdel", USER)
        with suppress(OSError):  # A server may keep a file there too.
            CONFIG.parent.rmdir()
        _say("Removed the agent, its models and its key. Revoke the device on the server.")
    else:
        _say(f"Removed the agent. {STATE} and {CONFIG} stay, for the next install.")
    return 0


def _install_packages(
    server: Server, wheels: list[dict[str, Any]], more: list[str], accepted: list[str]
) -> None:
    installed, kind = _names(_own_packages()), board_kind(Path("/"))
    plan = choose_runtime(kind, {it["name"] for it in wheels}, _names(sys.path), installed)
    extras = ("camera", *plan.extras, *more)
    unwanted = {it for builds in GPU_BUILDS.values() for it in builds} - {plan.gpu_wheel}
    unwanted |= {name for extra, name in EXTRAS.items() if extra not in extras}
    proprietary = choose_proprietary(kind, accepted, installed)
    unwanted |= {package for package, _ in PROPRIETARY.values()} - {*proprietary}
    shared = plan.system_packages or "packages = true" in _read(HOME / "pyvenv.cfg")
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:  # /tmp may be in memory.
        wanted = [it for it in wheels if it["name"] not in unwanted]
        _say(f"Downloading {sum(it['bytes'] for it in wanted) / 1e6:.0f} MB from {server.url}.")
        newest = {it["name"]: server.download(it, Path(folder)) for it in wanted}
        _say(f"Installing into {HOME}.")
        venv.create(HOME, system_site_packages=shared, symlinks=True)
        _add_pip(newest.get("pip"))
        pip = (PYTHON, "-m", "pip", "--disable-pip-version-check", "--no-cache-dir")
        # These two by their paths, so that no package of the same name comes from an index.
        gpu = [newest[plan.gpu_wheel]] if plan.gpu_wheel else []
        needs = (f"{newest['edgefleet']}[{','.join(extras)}]", *gpu, *proprietary, plan.numpy)
        command = (*pip, "install", "--only-binary=:all:", "--find-links", folder, *needs)
        try:
            _run(*command, "--no-index")
        except InstallError as error:
            _say(f"A wheel is missing, so pip will ask its index. {str(error).splitlines()[-1]}")
            _run(*command, "--retries=1")
        if _differs_from_installed(own := newest["edgefleet"]):  # pip goes by the version alone.
            _run(*pip, "install", "--no-index", "--no-deps", "--force-reinstall", own)
        if kind in GPU_BUILDS and "onnxruntime" in installed and (gpu or plan.system_packages):
            _run(*pip, "uninstall", "--yes", "onnxruntime")  # It shares its files with the other.
            if gpu:
                _run(*pip, "install", "--no-index", "--no-deps", "--force-reinstall", *gpu)


def _differs_from_installed(wheel: Path) -> bool:
    with zipfile.ZipFile(wheel) as archive:
        code = [it for it in archive.namelist() if it.endswith((".py", ".so"))]
        return not any(
            all(
                (path := Path(site, it)).is_file() and path.read_bytes() == archive.read(it)
                for it in code
            )
            for site in _own_packages()
        )


def _add_pip(wheel: Path | None) -> None:
    if _try(PYTHON, "-c", "import pip"):
        return
    if wheel:
        _run(PYTHON, wheel / "pip", "install", "--no-index", "--no-cache-dir", wheel)
    elif not _try(PYTHON, "-m", "ensurepip", "--default-pip"):
        raise InstallError("There is no pip. Add its wheel to the server, or install python3-venv.")


def _add_tpm_tools() -> None:
    if shutil.which("tpm2"):
        return
    _say("Installing tpm2-tools, with which the agent seals its key to a TPM.")
    apt = ("env", "DEBIAN_FRONTEND=noninteractive", "apt-get", "-qq", "-oDPkg::Lock::Timeout=60")
    command = (*apt, "install", "--no-install-recommends", "tpm2-tools")
    if not (_try(*command) or (_try(*apt, "update") and _try(*command))):
        _say("That failed. The disk is not protected until you install tpm2-tools.")


def _add_user() -> None:
    for group in GROUPS:
        _run("groupadd", "--system", "--force", group)
    if not _try("id", USER):
        home = ("--home-dir", CACHE, "--no-create-home")
        _run("useradd", "--system", "--user-group", "--shell", "/bin/false", *home, USER)
    _run("usermod", "--append", "--groups", ",".join(GROUPS), USER)
    _write(RULES, RULES_TEXT)
    _try(
        "udevadm", "control", "--reload"
    )  # It fails in a container or an image, and is not needed.
    for node in (it for pattern in NODES for it in Path("/dev").glob(pattern)):
        _try("udevadm", "trigger", "--settle", f"--name-match={node}")
    STATE.mkdir(0o700, exist_ok=True)
    shutil.chown(STATE, USER, USER)


def _configure(url: str, first_boot_token: str | None) -> None:
    """Adds the settings that the file lacks, and changes none that it has."""
    settings, text = {"state": str(STATE)}, _read(CONFIG).lstrip("\ufeff")
    if (proxy := getproxies().get("https")) and not proxy_bypass(urlsplit(url).netloc):
        settings["proxy"] = proxy
    if first_boot_token:
        _write(TOKEN_FILE, f"{first_boot_token}\n", secret=True)
        shutil.chown(TOKEN_FILE, USER)
        settings["join_token_file"] = str(TOKEN_FILE)
    own_keys = re.split(r"(?m)^\s*\[", text)[0]  # A label may be named state too.
    present = re.findall(r"""(?m)^[\s"']*(\w+)[\s"']*=""", own_keys)
    if missing := {key: it for key, it in settings.items() if key not in present}:
        lines = "".join(f"{key} = {json.dumps(it)}\n" for key, it in missing.items())
        _write(CONFIG, lines + text, secret=True)


def _enrol(token: str, name: str | None) -> str:
    """Returns the device's id."""
    user = {"user": USER, "group": USER, "extra_groups": GROUPS}
    with suppress(InstallError):
        known = json.loads(_run(AGENT, "status", "--json", "--state", STATE, **user))
        if known.get("retired"):
            sys.exit("It was retired. Run the line with --uninstall --purge, and then again.")
        if known.get("protection", {}).get("state") != "lost":
            _say(f"It is enrolled already, as {known['name']}.")
            return str(known["id"])
        _say(f"Its TPM cannot unseal the key of {known['name']}. Revoke that device on the server.")
        _run("systemctl", "stop", SERVICE)
    naming = [f"--name={name}"] if name else []
    made = json.loads(_run(AGENT, "enroll", token, *naming, "--json", "--state", STATE, **user))
    _say(f"Enrolled as {made['name']}.")
    return str(made["id"])


def _check_membership(server: Server, device: str) -> None:
    with server.open(f"devices/{quote(device)}") as reply:
        standing = json.load(reply)
    if standing != "enrolled":
        cause = "was revoked" if standing == "revoked" else "is enrolled with another server"
        raise InstallError(
            f"This board {cause}, so it has not joined {server.url}. To enrol it anew, run the "
            "line with --purge, which deletes its models and its agent.toml. Then run a new line."
        )


def _what_the_service_runs() -> str:
    """A digest of all that a restart would change. While it holds, the models are left alone."""
    records = [it for folder in _own_packages() for it in Path(folder).glob("*.dist-info/RECORD")]
    groups = sorted(it.gr_name for it in grp.getgrall() if USER in it.gr_mem)
    is_shared = "packages = true" in _read(HOME / "pyvenv.cfg")
    texts = [_read(it) for it in (*sorted(records), UNIT)]
    changed = CONFIG.stat().st_mtime_ns  # Not its text: anyone may read this, and guess a password.
    return hashlib.sha256(json.dumps([texts, groups, is_shared, changed]).encode()).hexdigest()


def _own_packages() -> list[str]:
    return [str(HOME / f"lib/python3.{sys.version_info[1]}/site-packages")]


def _names(folders: list[str]) -> set[str]:
    found = (str(it.metadata["Name"]) for it in distributions(path=folders))
    return {re.sub(r"[-_.]+", "-", it).lower() for it in found}


def _run(*command: object, **options: Any) -> str:
    words = list(map(str, command))
    done = subprocess.run(
        words, stdin=subprocess.DEVNULL, capture_output=True, errors="replace", cwd="/", **options
    )
    if done.returncode:
        said = (done.stderr.strip() or done.stdout.strip())[-2000:]
        raise InstallError(f"{Path(words[0]).name} failed:\n{said}")
    return str(done.stdout)


def _try(*command: object) -> bool:
    with suppress(InstallError, FileNotFoundError):
        _run(*command)
        return True
    return False


def _read(path: Path) -> str:
    return path.read_text("utf-8", "surrogateescape") if path.is_file() else ""


def _write(path: Path, text: str, *, secret: bool = False) -> None:
    """Replaces a file whole. Only root and the agent can read a secret one."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=path.parent, prefix=".", delete=False) as draft:
        draft.write(text.encode(errors="surrogateescape"))
        draft.flush()
        os.fchown(draft.fileno(), 0, pwd.getpwnam(USER).pw_gid if secret else 0)
        os.fchmod(draft.fileno(), 0o640 if secret else 0o644)
        os.fsync(draft.fileno())
    Path(draft.name).replace(path)


def _say(text: str) -> None:
    print(text, flush=True)


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("installer", description=__doc__)
    add = parser.add_argument
    add("token", nargs="?", metavar="JOIN_TOKEN")
    add("--name", help="default: the host name, with a suffix if that is taken")
    add("--extra", action="append", default=[], choices=[*EXTRAS, "text"], help="may be repeated")
    terms = "install that maker's runtime for its NPU, whose terms you have read and accept"
    add("--accept-terms", action="append", default=[], choices=[*PROPRIETARY], help=terms)
    add("--image", action="store_true", help="start nothing: each copy enrols at its first boot")
    add("--uninstall", action="store_true", help="remove the agent, but not its identity or models")
    add("--purge", action="store_true", help="remove those too, its configuration and its user")
    args = parser.parse_args()
    if not (args.token or args.uninstall or args.purge):
        parser.error("give a join token, or --uninstall")
    if args.image and (args.name or (STATE / "identity.json").exists()):
        parser.error("an image takes no --name, and must not be enrolled: its copies would clash")
    return args


def main() -> int:
    args = _arguments()
    if sys.version_info < (3, 10) or sys.maxsize < 2**32:
        raise InstallError("The agent needs a 64-bit system, with Python 3.10 or later.")
    if os.geteuid() != 0:
        if not shutil.which("sudo"):
            raise InstallError("Run this as root.")
        proxies = [f"{scheme}_proxy={it}" for scheme, it in getproxies().items()]
        os.execvp("sudo", ["sudo", "env", *proxies, sys.executable, *sys.orig_argv[1:]])
    os.umask(0o022)
    os.environ["PATH"] = f"{os.environ.get('PATH', os.defpath)}:/usr/sbin:/sbin"
    try:
        return uninstall(args.purge) if args.uninstall or args.purge else install(args)
    finally:
        os.sync()  # A board is often unplugged as soon as this ends.


if __name__ == "__main__":
    try:
        sys.exit(main())
    except (InstallError, OSError, HTTPException) as failure:
        sys.exit(f"Error: {failure}")
