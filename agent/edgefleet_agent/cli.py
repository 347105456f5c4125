"""The `edgefleet-agent` command."""

import argparse
import json
import os
import sys
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path

import msgspec

from edgefleet_agent import daemon, systemd
from edgefleet_agent.commands import UNENCRYPTED, Document, as_owner_of, run_command
from edgefleet_agent.config import DEFAULT_FILE, Config, load_config
from edgefleet_agent.link import enrolment
from edgefleet_agent.link.new_identity import vault_for_enrolment
from edgefleet_agent.selfupdate.handover import inherited_options
from edgefleet_agent.state.folder import make_private
from edgefleet_agent.state.sealing.vault import Vault
from edgefleet_common.durable import make_folder, replacing, write_durably
from edgefleet_common.errors import EdgefleetError, InputError
from edgefleet_common.lock import owning
from edgefleet_common.units import parse_pairs, printable
from edgefleet_ota.enrolment import Credentials, parse_join_token
from edgefleet_ota.formats import decode
from edgefleet_ota.manifest import AGENT
from edgefleet_ota.messages import ModelStatus
from edgefleet_targets.capabilities import why_unsuitable
from edgefleet_targets.probe import probe
from edgefleet_targets.profiles import builtin_targets, find_target

Result = tuple[Document, list[str]]  # For programs, and for people.


def _enroll(args: argparse.Namespace) -> Result:
    token, config = parse_join_token(args.join_token), args.config
    folder = config.folder
    make_folder(folder, 0o700)
    with as_owner_of(folder), owning(folder, "agent"):
        make_private(folder)
        if args.request and args.keep_sharing:
            raise InputError("Give --share-inputs in the last step, with --reply.")
        vault = vault_for_enrolment(config, give_up_sealed=args.give_up_sealed)
        if args.reply:
            credentials = decode(args.reply.read_bytes(), Credentials, "reply")
        else:
            labels = config.labels | parse_pairs(args.label)
            request = enrolment.begin(
                folder, token, config.name, labels, probe(config.stand_in), vault
            )
            if args.request:
                write_durably(args.request, msgspec.json.encode(request.for_a_file()), private=True)
                advice = "Take it to `edgefleet device admit`, and bring the reply to --reply."
                return {"request": str(args.request)}, [f"Wrote {args.request}. {advice}"]
            credentials = enrolment.submit(token, request, config.proxy)
        identity = enrolment.finish(
            folder, token, credentials, vault, share_inputs=args.keep_sharing
        )
    start = "edgefleet-agent run" + (f" --state {args.state}" if args.state else "")
    line = f"Enrolled as {identity.name} ({identity.device}). Start it with `{start}`."
    return {"name": identity.name, "id": identity.device}, [line, *_sealing_note(vault)]


def _sealing_note(vault: Vault) -> list[str]:
    if vault.is_sealing:
        return ["Its key is sealed to the TPM."]
    return [f"Its disk is not protected. {vault.fault}"] if vault.fault else []


def _run(args: argparse.Namespace) -> Result:
    daemon.run(args.config, args.options, as_json=args.json)
    return {"stopped": True}, []


def _status(args: argparse.Namespace) -> Result:
    document = run_command(args.config, "status")
    state = f"running, {document['connection']}" if document["running"] else "not running"
    lines = [f"{document['name']} ({document['id']}): {state}"]
    if protection := document.get("protection"):
        lines.append(protection["detail"])
    if document.get("agent"):
        lines += _describe(AGENT, msgspec.convert(document["agent"], ModelStatus))
    for name, status in msgspec.convert(document["models"], dict[str, ModelStatus]).items():
        lines += _describe(name, status)
        serving = status.serving
        document["models"][name] |= {
            "version": serving and serving.version,
            "target": serving and serving.target,
        }
    return document, lines if document["models"] else [*lines, "No model has been rolled out here."]


def _describe(name: str, status: ModelStatus) -> list[str]:
    serving, execution = status.serving, status.execution
    line = f"{name}: {serving.version}, {serving.target}" if serving else f"{name}: nothing serves"
    if execution:
        line += f", on {execution.runtime} {execution.runtime_version} ({execution.processor})"
        line += ", standing in for the real hardware" * execution.stand_in
    notes = [
        status.phase == "trial" and "On trial.",
        status.phase in ("fetching", "proving")
        and f"{status.phase.title()} {status.wanted}: {status.bytes_received / 1e6:.1f} MB so far.",
        status.phase == "shadowing" and f"Comparing {status.wanted} with it on live inputs.",
        status.delay and status.delay.message,
        status.fallback and f"Fallback: {status.fallback}",
        status.failure and f"Gave up {status.wanted or 'a release'}: {status.failure.message}",
        status.previous and f"Can roll back to {status.previous}.",
    ]
    return [line, *(f"  {note}" for note in notes if note)]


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


def _doctor(args: argparse.Namespace) -> Result:
    document = run_command(args.config, "doctor")
    width = max(len(it["name"]) for it in document["checks"])
    return document, [
        f"{'ok' if it['ok'] else 'FAILED':6}  {it['name']:{width}}  {it['detail']}"
        for it in document["checks"]
    ]


def _install(args: argparse.Namespace) -> Result:
    if not args.file.is_file():
        raise InputError(f"There is no file {args.file}.")
    with args.file.open("rb") as bundle:
        done = run_command(args.config, "install", file=bundle)
    note = "" if done["serving"] else " It takes over once it agrees with the old on live inputs."
    return done, [f"Installed {done['model']}:{done['version']} ({done['target']}).{note}"]


def _rollback(args: argparse.Namespace) -> Result:
    done = run_command(args.config, "rollback", args.model)
    return done, [f"{done['model']} is back on {done['version']}, until an operator orders again."]


def _report(args: argparse.Namespace) -> Result:
    with replacing(args.file) as file:
        form = UNENCRYPTED if args.unencrypted else ""
        done = run_command(args.config, "report", form, file) | {"file": str(args.file)}
        if done["samples"] and args.unencrypted:
            os.fchmod(file.fileno(), 0o600)
    wrote = f"Wrote the status, {done['records']} records and {done['samples']} samples."
    held = [f"{done['withheld']} samples stay here. {done['reason']}"] if "reason" in done else []
    return done, [f"{wrote} See `edgefleet device import-report`.", *held]


def _bench(args: argparse.Namespace) -> Result:
    done = run_command(args.config, "bench")
    lines = [
        f"{it['model']}:{it['version']} ({it['target']}) on {it['runtime']}, {it['processor']}"
        f"{', standing in' * it['stand_in']}: {it['p50_ms']:.2f} ms, p95 {it['p95_ms']:.2f} ms, "
        f"{it['per_second']:.0f} a second, {it['memory_bytes'] / 1e6:.0f} MB ({it['runs']} runs)"
        for it in done["models"]
    ]
    return done, lines or ["No model has been rolled out here."]


def _unit(_: argparse.Namespace) -> Result:
    return {"unit": systemd.unit()}, systemd.unit().splitlines()


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("edgefleet-agent", description="Run models on this device.")
    parser.add_argument("--version", action="version", version=version("edgefleet"))
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(
        name: str, work: Callable[[argparse.Namespace], Result], job: str
    ) -> Callable[..., object]:
        sub = commands.add_parser(name, help=job, description=job)
        sub.set_defaults(work=work)
        sub.add_argument("--state", metavar="DIR", help=f"default: {Config().state}")
        sub.add_argument("--config", type=Path, metavar="FILE", help=f"default: {DEFAULT_FILE}")
        sub.add_argument("--json", action="store_true", help="print one JSON document")
        sub.add_argument("--yes", action="store_true", help=argparse.SUPPRESS)
        return sub.add_argument

    stand_in = "run this target's artifacts on this CPU, and say so"
    add = command("enroll", _enroll, "Get an identity from the fleet server.")
    add("join_token", metavar="JOIN_TOKEN")
    add("--name", help="default: the host name, with a suffix if that is taken")
    add("--label", action="append", default=[], metavar="KEY=VALUE", help="may be repeated")
    add("--stand-in", metavar="TARGET", help=stand_in)
    add("--proxy", metavar="URL", help="an HTTP proxy, as http://HOST:PORT")
    sharing = "let pictures, sound and text leave this device"
    add("--share-inputs", dest="keep_sharing", action="store_true", help=sharing)
    giving_up = "enrol anew although the TPM that sealed this folder does not answer"
    add("--give-up-sealed", action="store_true", help=giving_up)
    add("--request", type=Path, metavar="FILE", help="without a network: write the request here")
    add("--reply", type=Path, metavar="FILE", help="without a network: finish with this reply")
    add = command("run", _run, "Serve models, and follow the fleet server.")
    add("--port", type=int, help=f"default: {Config().port}")
    add("--host", help="where to listen; off loopback it needs --token-file")
    add("--token-file", metavar="FILE", help="holds the token that callers must show")
    add("--socket", metavar="PATH", help="listen on this Unix socket too")
    add("--stand-in", metavar="TARGET", help=stand_in)
    add("--threads", type=int, help="for each model; default: the runtime's choice")
    add("--memory-budget", metavar="BYTES", help="for all models together, as 500M")
    add("--metered", action="store_const", const=True, help="spend little traffic when idle")
    add("--heartbeat", help="how often to report; default: 30s, or 15m if metered")
    add("--bandwidth", metavar="BYTES", help="download at most this a second, as 50k")
    add("--proxy", metavar="URL", help="an HTTP proxy, as http://HOST:PORT")
    add("--join-token-file", metavar="FILE", help="enrol with it, unless already enrolled")
    command("bench", _bench, "Measure the installed models on this hardware.")
    command("unit", _unit, "Print a systemd unit for this installation.")
    command("status", _status, "Show what runs here.")
    command("probe", _probe, "Show what this hardware can do.")
    command("doctor", _doctor, "Try each runtime, accelerator and camera, and name each mend.")
    command("install", _install, "Install an offline bundle.")("file", type=Path, metavar="FILE")
    add = command("rollback", _rollback, "Go back to the previous release.")
    add("model", metavar="MODEL", help=f"or {AGENT}, for the agent itself")
    add = command("report", _report, "Write the status, telemetry and samples to a file, to carry.")
    add("file", type=Path, metavar="FILE")
    add("--unencrypted", action="store_true", help="to see what it holds, as can whoever finds it")
    return parser


def main() -> None:
    args = _parser().parse_args()
    try:
        args.options = inherited_options()
        args.config = args.options.config if args.options else load_config(args.config, vars(args))
        if args.config.stand_in:
            find_target(args.config.stand_in)
        document, lines = args.work(args)
    except (EdgefleetError, OSError) as error:
        is_closed = isinstance(error.__cause__ or error, PermissionError) and os.geteuid() != 0
        advice = " Run it with sudo." * is_closed
        print(f"Error: {printable(error)}{advice}", file=sys.stderr)
        if args.json:
            code = getattr(error, "code", "system")
            print(json.dumps({"error": {"code": code, "message": str(error)}}))
        sys.exit(getattr(error, "exit_status", 1))
    except KeyboardInterrupt:
        sys.exit(130)
    for line in [json.dumps(document, indent=2)] if args.json else map(printable, lines):
        print(line)
    if not all(it["ok"] for it in document.get("checks", ())):
        sys.exit(1)


if __name__ == "__main__":
    main()
