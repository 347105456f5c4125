"""Shares a scenario's devices among processes. Each device has its own key and connection."""

import multiprocessing
import os
import secrets
import signal
import tempfile
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack, suppress
from multiprocessing.connection import Connection
from pathlib import Path

from edgefleet.simulator import agents
from edgefleet.simulator.leaving import leave
from edgefleet.simulator.light import runner
from edgefleet.simulator.scenario import Scenario, Troupe
from edgefleet_common.errors import EdgefleetError
from edgefleet_ota.enrolment import parse_join_token
from edgefleet_targets.profiles import find_target


def run(
    scenario: Scenario, count: int, state: Path | None, ready: Callable[[], None]
) -> Counter[str]:
    """Until a signal comes. The result counts what light devices have sent.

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
    stuck: list[EdgefleetError] = []
    with ExitStack() as stack, suppress(KeyboardInterrupt):
        folder = state or Path(
            stack.enter_context(tempfile.TemporaryDirectory(prefix="edgefleet-"))
        )
        batch, pipes = secrets.token_hex(2), []
        for first in range(0, count, each):
            ours, theirs = context.Pipe()
            numbers = range(first, min(first + each, count))
            troupe = Troupe(scenario, folder.absolute(), batch, numbers, temporary=state is None)
            (process := context.Process(target=_host, args=(troupe, theirs))).start()
            theirs.close()
            stack.callback(process.join)
            stack.callback(_collect, ours, sent, stuck)
            pipes.append(ours)
        for pipe in pipes:
            stack.callback(_say, pipe, "stop")
        for pipe in pipes:
            if problem := pipe.recv():
                raise EdgefleetError(problem)
        ready()
        signal.pause()
    if stuck:
        advice = "Some simulated devices are still enrolled. Revoke those labelled simulated=true."
        raise EdgefleetError(f"{stuck[0]} {advice}")
    return sent


def _host(troupe: Troupe, parent: Connection) -> None:
    """Says None once it is ready, then what stopped it or what it sent, then any later fault."""
    os.setpgid(0, 0)  # Ctrl-C is for the parent.
    play = runner.play if troupe.scenario.light else agents.play
    try:
        _say(parent, play(troupe, parent, lambda: _say(parent, None)))
    except (EdgefleetError, OSError) as error:
        _say(parent, str(error))
    finally:
        try:
            leave(map(troupe.folder, troupe.numbers) if troupe.temporary else ())
        except EdgefleetError as error:
            _say(parent, error)


def _say(pipe: Connection, word: object) -> None:
    with suppress(OSError):  # The other end has gone.
        pipe.send(word)


def _collect(pipe: Connection, sent: Counter[str], stuck: list[EdgefleetError]) -> None:
    """Until its process has ended."""
    with suppress(EOFError, OSError):
        while True:
            if isinstance(word := pipe.recv(), Counter):
                sent.update(word)
            elif isinstance(word, EdgefleetError):
                stuck.append(word)
