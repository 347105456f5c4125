"""The `edgefleet-agent` command."""

import argparse
import json
import logging
import os
import socket
import sys
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path

import msgspec

from agent import daemon
from agent.commands import Document, run_command
from agent.core import Settings
from agent.link import enrolment
from agent.status import sentences
from device_targets.capabilities import why_unsuitable
from device_targets.errors import EdgefleetError, InputError
from device_targets.probe import probe
from device_targets.profiles import builtin_targets, find_target
from ota.durable import make_folder, write_durably
from ota.enrolment import Credentials, parse_join_token
from ota.formats import decode
from ota.lock import owning
from ota.messages import ModelStatus
from ota.units import parse_bytes, parse_pairs, parse_seconds, printable

Result = tuple[Document, list[str]]  # For programs, and for people.


def _enroll(args: argparse.Namespace) -> Result:
    token, folder = parse_join_token(args.join_token), args.state
    make_folder(folder, 0o700)
    with owning(folder, "agent"):
        if args.reply:
            credentials = decode(args.reply.read_bytes(), Credentials, "reply")
        else:
            request = enrolment.begin(
                folder, token, args.name, parse_pairs(args.label), args.stand_in
            )
            if args.request:
                write_durably(args.request, msgspec.json.encode(request), private=True)
                advice = "Take it to `edgefleet device admit`, and bring the reply to --reply."
                return {"request": str(args.request)}, [f"Wrote {args.request}. {advice}"]
            credentials = enrolment.submit(token, request)
        identity = enrolment.finish(folder, token, credentials)
    line = f"Enrolled as {identity.name} ({identity.device}). Start it with `edgefleet-agent run`."
    return {"name": identity.name, "id": identity.device}, [line]


def _run(args: argparse.Namespace) -> Result:
    logging.basicConfig(level=logging.WARNING, format="%(asctime)s %(message)s")
    logging.getLogger("agent").setLevel(logging.INFO)
    heartbeat = parse_seconds(args.heartbeat)
    if not 0.1 <= heartbeat <= 86_400 or args.threads < 0:
        raise InputError("--heartbeat is from 0.1s to 1d, and --threads is not negative.")
    settings = Settings(args.threads, heartbeat, parse_bytes(args.bandwidth) or None)
    daemon.run(args.state, settings, args.stand_in, args.port)
    return {"stopped": True}, []


def _status(args: argparse.Namespace) -> Result:
    document = run_command(args.state, "status")
    state = f"running, {document['connection']}" if document["running"] else "not running"
    lines = [f"{document['name']} ({document['id']}): {state}"]
    for name, status in msgspec.convert(document["models"], dict[str, ModelStatus]).items():
        lines += sentences(name, status)
        serving = status.serving
        document["models"][name] |= {
            "version": serving and serving.version,
            "target": serving and serving.target,
        }
    return document, lines if document["models"] else [*lines, "No model has been rolled out here."]


def _probe(args: argparse.Namespace) -> Result:
    found = probe()
    hardware, gaps = (
        found.hardware,
        {n: why_unsuitable(t, found) for n, t in builtin_targets().items()},
    )
    lines = [
        f"{hardware.cpu_model}, {hardware.architecture}, {hardware.cores} cores, "
        f"{hardware.memory_bytes / 1e9:.1f} GB of memory",
        f"Features: {', '.join(hardware.cpu_features) or 'none that help'}",
        f"Accelerators: {', '.join(map(' '.join, hardware.accelerators.items())) or 'none'}",
        "Runtimes:",
    ]
    for name, runtime in found.runtimes.items():
        offers = "; ".join(f"{it} ({', '.join(kinds)})" for it, kinds in runtime.processors.items())
        lines.append(f"  {name:14}{runtime.problem or f'{runtime.version}: {offers}'}")
    lines += [
        "Targets:",
        *(f"  {name:14}{f'no: {gap}' if gap else 'yes'}" for name, gap in gaps.items()),
    ]
    targets = [name for name, gap in gaps.items() if gap is None]
    return msgspec.to_builtins(found) | {"targets": targets}, lines


def _install(args: argparse.Namespace) -> Result:
    done = run_command(args.state, "install", str(args.file.absolute()))
    return done, [f"Installed {done['model']}:{done['version']} ({done['target']})."]


def _rollback(args: argparse.Namespace) -> Result:
    done = run_command(args.state, "rollback", args.model)
    return done, [f"{done['model']} is back on {done['version']}, until an operator orders again."]


def _report(args: argparse.Namespace) -> Result:
    done = run_command(args.state, "report", str(args.file.absolute()))
    return done, [f"Wrote the status and {done['records']} records. See `edgefleet device import`."]


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("edgefleet-agent", description="Run models on this device.")
    parser.add_argument("--version", action="version", version=version("edgefleet"))
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    state = os.environ.get("EDGEFLEET_STATE", "~/.local/state/edgefleet-agent")

    def command(
        name: str, work: Callable[[argparse.Namespace], Result], job: str
    ) -> Callable[..., object]:
        sub = commands.add_parser(name, help=job, description=job)
        sub.set_defaults(work=work, stand_in=None)
        sub.add_argument("--state", default=state, metavar="DIR", help="default: %(default)s")
        sub.add_argument("--json", action="store_true", help="print one JSON document")
        sub.add_argument("--yes", action="store_true", help=argparse.SUPPRESS)
        return sub.add_argument

    stand_in = "run this target's artifacts on this CPU, and say so"
    add = command("enroll", _enroll, "Get an identity from the fleet server.")
    add("join_token", metavar="JOIN_TOKEN")
    add("--name", default=socket.gethostname(), help="default: the host name")
    add("--label", action="append", default=[], metavar="KEY=VALUE", help="may be repeated")
    add("--stand-in", metavar="TARGET", help=stand_in)
    add("--request", type=Path, metavar="FILE", help="without a network: write the request here")
    add("--reply", type=Path, metavar="FILE", help="without a network: finish with this reply")
    add = command("run", _run, "Serve models, and follow the fleet server.")
    add("--port", type=int, default=8500, help="on loopback; default: %(default)s")
    add("--stand-in", metavar="TARGET", help=stand_in)
    add("--threads", type=int, default=0, help="for each model; default: the runtime's choice")
    add("--heartbeat", default="30s", help="how often to report; default: %(default)s")
    add("--bandwidth", default="0", metavar="BYTES", help="download at most this a second, as 50k")
    command("status", _status, "Show what runs here.")
    command("probe", _probe, "Show what this hardware can do.")
    command("install", _install, "Install an offline bundle.")("file", type=Path, metavar="FILE")
    command("rollback", _rollback, "Go back to the previous release.")("model", metavar="MODEL")
    add = command("report", _report, "Write the status and telemetry to a file, to carry away.")
    add("file", type=Path, metavar="FILE")
    return parser


def main() -> None:
    args = _parser().parse_args()
    args.state = Path(args.state).expanduser().absolute()
    try:
        if args.stand_in:
            find_target(args.stand_in)
        document, lines = args.work(args)
    except (EdgefleetError, OSError) as error:
        print(f"Error: {printable(error)}", file=sys.stderr)
        if args.json:
            code = getattr(error, "code", "system")
            print(json.dumps({"error": {"code": code, "message": str(error)}}))
        sys.exit(getattr(error, "exit_status", 1))
    except KeyboardInterrupt:
        sys.exit(130)
    for line in [json.dumps(document, indent=2)] if args.json else map(printable, lines):
        print(line)


if __name__ == "__main__":
    main()
