"""Shares a scenario's devices among processes. Each device has its own key and connection."""

import multiprocessing
import os
import secrets
import signal
import tempfile
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from multiprocessing.connection import Connection
from pathlib import Path

import httpx
import msgspec

from edgefleet.simulator import agents
from edgefleet.simulator.light import runner
from edgefleet.simulator.scenario import DeviceGroup, Scenario
from edgefleet_agent.state.identity import identity_record, trust_record
from edgefleet_common.errors import EdgefleetError
from edgefleet_ota import leaving
from edgefleet_ota.enrolment import parse_join_token, refusal_message
from edgefleet_ota.tls import client_context
from edgefleet_targets.profiles import find_target

LEAVE_TIMEOUT_SECONDS = 60


def run(
    scenario: Scenario, count: int, state: Path | None, ready: Callable[[], None]
) -> Counter[str]:
    """Run the simulation until a signal comes. The result counts what light devices have sent.

    Without a `state` they could never come back, so they then leave the fleet.
    """
    parse_join_token(scenario.token)
    for name in scenario.targets:
        find_target(name)
    for ending in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(ending) is not signal.SIG_IGN:  # As under nohup.
            signal.signal(ending, signal.default_int_handler)
    context = multiprocessing.get_context("spawn")
    each = runner.PER_PROCESS if scenario.light else agents.PER_PROCESS
    sent: Counter[str] = Counter()
    leave_errors: list[EdgefleetError] = []
    with ExitStack() as stack, suppress(KeyboardInterrupt):
        folder = state or Path(
            stack.enter_context(tempfile.TemporaryDirectory(prefix="edgefleet-"))
        )
        batch, pipes = secrets.token_hex(2), []
        for first in range(0, count, each):
            ours, theirs = context.Pipe()
            numbers = range(first, min(first + each, count))
            group = DeviceGroup(
                scenario, folder.absolute(), batch, numbers, temporary=state is None
            )
            (process := context.Process(target=_process_main, args=(group, theirs))).start()
            theirs.close()
            stack.callback(process.join)
            stack.callback(_collect, ours, sent, leave_errors)
            pipes.append(ours)
        for pipe in pipes:
            stack.callback(_send, pipe, "stop")
        for pipe in pipes:
            if problem := pipe.recv():
                raise EdgefleetError(problem)
        ready()
        signal.pause()
    if leave_errors:
        advice = "Some simulated devices are still enrolled. Revoke those labelled simulated=true."
        raise EdgefleetError(f"{leave_errors[0]} {advice}")
    return sent


def _process_main(group: DeviceGroup, parent: Connection) -> None:
    """Run one process's devices.

    It sends None once it is ready, then its error or its counts, then any error in leaving.
    """
    os.setpgid(0, 0)  # Ctrl-C is for the parent.
    run_devices = runner.run_devices if group.scenario.light else agents.run_devices
    try:
        _send(parent, run_devices(group, parent, lambda: _send(parent, None)))
    except (EdgefleetError, OSError) as error:
        _send(parent, str(error))
    finally:
        try:
            leave(map(group.folder, group.numbers) if group.temporary else ())
        except EdgefleetError as error:
            _send(parent, error)


def leave(folders: Iterable[Path]) -> None:
    """Take these devices out of their fleet, except any that never finished enrolling."""
    identities = ((it, identity_record(it).load()) for it in folders if it.exists())
    enrolled = [(folder, it) for folder, it in identities if it and it.device]
    if not enrolled or not (trust := trust_record(enrolled[0][0]).load()):
        return
    url, tls = trust.fleet.endpoints.enrolment, client_context(trust.fleet.authority)
    with httpx.Client(
        base_url=url, verify=tls, trust_env=False, timeout=LEAVE_TIMEOUT_SECONDS
    ) as http:
        for at in range(0, len(enrolled), leaving.MOST_AT_ONCE):
            some = enrolled[at : at + leaving.MOST_AT_ONCE]
            signatures = {it.device: leaving.sign(it.device, it.key) for _, it in some}
            body = msgspec.json.encode(leaving.LeaveRequest(signatures))
            try:
                reply = http.post(leaving.LEAVE_PATH, content=body)
            except httpx.TransportError as error:
                raise EdgefleetError(f"Cannot reach the server at {url}: {error}.") from error
            if not reply.is_success:
                raise EdgefleetError(f"The server refused. {refusal_message(reply.content)}")


def _send(pipe: Connection, message: object) -> None:
    with suppress(OSError):  # The other end has gone.
        pipe.send(message)


def _collect(pipe: Connection, sent: Counter[str], leave_errors: list[EdgefleetError]) -> None:
    """Read a process's counts and errors, until it has ended."""
    with suppress(EOFError, OSError):
        while True:
            if isinstance(message := pipe.recv(), Counter):
                sent.update(message)
            elif isinstance(message, EdgefleetError):
                leave_errors.append(message)
