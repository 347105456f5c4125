"""Gives each output every event, in order and at least once. One that fails holds up no other."""

import threading
import time
from collections.abc import Mapping

import msgspec

from edgefleet_agent.decisions.retries import Retries
from edgefleet_agent.outputs.senders import OutputError, Sender, sender_for
from edgefleet_agent.outputs.store import EventStore
from edgefleet_agent.state.events import Events
from edgefleet_agent.threads import Threads
from edgefleet_ota.settings.values import Output

BATCH = 100
LONGEST_PAUSE_SECONDS = 30


class Delivery:
    """One output's thread."""

    def __init__(
        self, name: str, output: Output, sent: int, store: EventStore, events: Events
    ) -> None:
        self.name, self.output, self.sent = name, output, sent
        self._store, self._events = store, events
        self._sender: tuple[Output, Sender] | None = None
        self._retries = Retries(LONGEST_PAUSE_SECONDS)
        self.problem: str | None = None
        self.is_wanted, self.ended = True, threading.Event()

    def run_once(self) -> None:
        output = self.output
        if self._sender and (self._sender[0] != output or not self.is_wanted):
            self._sender[1].close()
            self._sender = None
        if not self.is_wanted:
            self.ended.set()
        elif self._retries.is_due(time.monotonic(), output):
            self._sender = self._sender or (output, sender_for(output))
            self._send_all(*self._sender)

    def _send_all(self, output: Output, sender: Sender) -> None:
        while batch := self._store.after(self.sent, BATCH):
            for event in batch:
                if self.output != output or not self.is_wanted:
                    return
                try:
                    sender.send(msgspec.json.encode(event))
                except OutputError as error:
                    self._retries.add_failure(time.monotonic(), output)
                    self._set_problem(str(error))
                    return
                number = event["id"]
                assert isinstance(number, int)
                self.sent = number
                self._store.note_sent(self.name, number)
                self._retries.reset()
                self._set_problem(None)

    def _set_problem(self, problem: str | None) -> None:
        if problem and not self.problem:
            self._events.report("output_failing", f"Events wait for {self.name}. {problem}")
        elif self.problem and not problem:
            self._events.report("output_back", f"{self.name} takes events again.")
        self.problem = problem


class Outputs:
    def __init__(self, store: EventStore, events: Events, threads: Threads) -> None:
        self.store, self._events, self._threads = store, events, threads
        self.deliveries: Mapping[str, Delivery] = {}  # Replaced, so readers need no lock.
        self._is_recorded = False

    def follow(self, wanted: Mapping[str, Output], *, is_all: bool = True) -> None:
        """An output keeps its place while it keeps its name, so a mended address loses nothing."""
        self.store.flush()
        for name, delivery in self.deliveries.items():
            delivery.output, delivery.is_wanted = wanted.get(name, delivery.output), name in wanted
        if self._is_recorded and wanted.keys() == self.deliveries.keys():
            return
        places = self.store.keep_outputs(wanted.keys(), forget_others=is_all)
        self._is_recorded = places is not None
        self.deliveries = {name: it for name, it in self.deliveries.items() if name in wanted}
        for name in wanted.keys() - self.deliveries.keys() if places else ():
            assert places
            delivery = Delivery(name, wanted[name], places[name], self.store, self._events)
            wake = self.store.on_news.subscribe()
            self._threads.start(f"output {name}", delivery.run_once, wake, until=delivery.ended)
            self.deliveries = {**self.deliveries, name: delivery}

    def describe(self) -> dict[str, object]:
        return {
            name: {"sent": it.sent, "problem": it.problem} for name, it in self.deliveries.items()
        }
