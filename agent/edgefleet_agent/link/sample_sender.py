"""Sends samples to the server, one at a time, when nothing more urgent needs the link."""

import time
from collections import Counter
from contextlib import suppress

import msgspec

from edgefleet_agent.decisions.lifecycle import Phase
from edgefleet_agent.device import Device
from edgefleet_agent.link.pieces import Pieces
from edgefleet_agent.samples.outgoing import WithheldError
from edgefleet_agent.samples.store import Kept, StoreError
from edgefleet_agent.threads import InterruptedWorkError
from edgefleet_ota.errors import RejectedError
from edgefleet_ota.formats import digest_of
from edgefleet_ota.samples import SamplePiece, SampleReply
from edgefleet_ota.settings.capture import Capture, Rule
from edgefleet_ota.transfer.upload import Piece, Stored, upload

UNANSWERED = 4  # Pieces in a row, after which it pauses.
TRIES = 3  # For a sample that fails by itself. It then waits for the agent's next start.
LONGEST_PAUSE = 30  # Heartbeats.


class _PauseError(Exception):
    """None of this model's samples can go for now."""


class _DayIsSpentError(Exception):
    pass


class SampleSender:
    def __init__(self, device: Device) -> None:
        self._device, self._samples = device, device.samples
        self.pieces = Pieces(device, SampleReply)
        self._pauses: dict[str, tuple[Capture, int, float]] = {}  # How many, and until when.
        self._failures: Counter[str] = Counter()
        self._sent = 0

    def run_once(self) -> None:
        for model, capture in self._device.settings.now.capture.items():
            was, pauses, until = self._pauses.get(model, (capture, 0, 0))
            if was != capture:
                pauses, until = 0, 0
            if time.monotonic() < until or not self._samples.has_waiting(model):
                continue
            with suppress(InterruptedWorkError):
                before, problem = self._sent, self._send_all(model, capture)
                pauses = pauses if self._sent == before else 0
                self._samples.set_sending_problem(model, problem)
                heartbeats = min(2**pauses, LONGEST_PAUSE) if problem else 0
                until = time.monotonic() + heartbeats * self._device.settings.now.heartbeat_seconds
                self._pauses[model] = capture, min(pauses + 1, 10) if problem else 0, until

    def _send_all(self, model: str, capture: Capture) -> str | None:
        """Returns why any are left."""
        store, spent, problem = self._samples.store, set(), None
        try:
            self._check(model, capture)
            for name, rule in store.waiting(model):
                if self._failures[name] >= TRIES:
                    problem = problem or "The server has refused some of its samples."
                elif rule not in spent and (kept := store.get(model, name)):
                    try:
                        self._send(kept, capture)
                    except _DayIsSpentError:
                        spent.add(rule)
                        problem = f"The rule {rule} has sent its bytes for the day."
                    except RejectedError as error:
                        self._failures[name] += 1
                        problem = str(error)
                    except WithheldError as error:  # Later ones may be under other limits.
                        problem = str(error)
        except (_PauseError, WithheldError, StoreError) as error:
            return str(error)
        return problem

    def _check(self, model: str, capture: Capture) -> None:
        device = self._device
        device.stopping.check()
        now, own = device.settings.now, device.updater.status()
        phases = [it.phase for it in (*device.journal.state.models.values(), own) if it]
        if Phase.FETCHING in phases:
            raise InterruptedWorkError("An update needs the link.")
        if not device.in_sync.is_set() or now.capture.get(model) != capture:
            raise InterruptedWorkError("The connection or the settings have changed.")
        device.outgoing.limits_now()
        if now.metered and not capture.when_metered:
            raise _PauseError("Its link is metered. To send anyway, start with --when-metered.")

    def _send(self, kept: Kept, capture: Capture) -> None:
        sample, store = kept.about.sample, self._samples.store
        model, allowed = sample.model, capture.rules.get(sample.rule, Rule()).daily_bytes
        day, spent = before = store.spent(model, sample.rule)
        data, unanswered, is_lost = self._device.outgoing.sample(kept), 0, False

        def exchange(piece: Piece) -> Stored | None:
            nonlocal day, spent, unanswered, is_lost
            self._check(model, capture)
            if piece.data and spent >= allowed:
                raise _DayIsSpentError
            if piece.data:
                piece = msgspec.structs.replace(piece, data=piece.data[: allowed - spent])
            spent += len(piece.data)
            message = SamplePiece(
                piece, model, kept.about.taken.age, capture.windows, capture.timezone
            )
            reply = self.pieces.exchange(message, lambda it: it.stored.answers(piece))
            if (unanswered := 0 if reply else unanswered + 1) >= UNANSWERED:
                raise _PauseError("The server has not answered about its samples. They wait.")
            if reply is None:
                return None
            if reply.stored.refusal and not piece.data:
                raise _PauseError(reply.stored.refusal)
            day, spent = reply.day, spent if reply.day == day else len(piece.data)
            is_lost |= reply.send_data
            return reply.stored

        try:
            upload(int(digest_of(data)[:12], 16), data, exchange, ask_first=True)
        finally:
            if (day, spent) != before:
                store.note_spent(model, sample.rule, day, spent)
        if is_lost and kept.was_sent:
            store.note_lost(sample.id)
        else:
            store.note_sent({sample.id: sample.revision})
            self._sent += 1
