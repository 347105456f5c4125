"""Scores a candidate and the release that serves on the device's own labelled samples.

It needs no network, and only counts come of it.
"""

import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

from edgefleet_agent.samples.inspector import Contest, Contested
from edgefleet_agent.samples.keeper import Samples
from edgefleet_agent.serving.call import NotServingError
from edgefleet_agent.serving.dispatcher import Dispatcher
from edgefleet_agent.serving.shadow_rules import SiteResult, judge_on_site
from edgefleet_agent.serving.wire import File
from edgefleet_agent.serving.worker import FailedError, ModelInstance, WorkerGoneError
from edgefleet_agent.shortage import ShortageError
from edgefleet_agent.threads import Check
from edgefleet_common.errors import InputError, ModelError
from edgefleet_ota.messages import Installed, Problem

MOST_SAMPLES = 1000  # The newest.
SECONDS, FEWEST_WHATEVER_THE_TIME = 300, 100
FLOWING_SECONDS = 1


class OldAnswer(NamedTuple):
    sample: str
    predictions: bytes


class _Row(NamedTuple):
    found: Contested
    truth: int  # Its hash.
    was_sent: bool


class SiteTest:
    def __init__(self, samples: Samples, dispatcher: Dispatcher, check: Check) -> None:
        self._samples, self._dispatcher, self._check = samples, dispatcher, check

    def old_answers(self) -> Iterator[OldAnswer]:
        """Asks the release that serves. While it has callers, they keep half of its time."""
        dispatcher, store = self._dispatcher, self._samples.store
        deadline = time.monotonic() + SECONDS
        with _waiting_out_trouble():
            for count, name in enumerate(store.labelled(dispatcher.name)[:MOST_SAMPLES]):
                self._check()
                if (start := time.monotonic()) > deadline and count >= FEWEST_WHATEVER_THE_TIME:
                    return
                if not (kept := store.get(dispatcher.name, name)):
                    continue
                try:
                    old = dispatcher.await_worker()
                    answer, body = dispatcher.ask_uncounted(old, File(), kept.data)
                except (InputError, ModelError, WorkerGoneError):
                    continue
                except NotServingError:
                    if not dispatcher.outage:
                        raise
                    return  # It no longer loads, and any release is better than none.
                if start < dispatcher.recent.asked_at + FLOWING_SECONDS:
                    time.sleep(time.monotonic() - start)
                yield OldAnswer(name, answer.predictions or bytes(body))

    def run(
        self, old: Installed, new: ModelInstance, answers: Iterable[OldAnswer], seconds: float
    ) -> SiteResult:
        """Raises ShortageError if the samples cannot be read for now, so the install waits."""
        model, samples = self._dispatcher.name, self._samples
        was, now = (samples.releases.get(model, it) for it in (old, new.installed))
        kind = now.task.name, now.input_kind
        if (was.task.name, was.input_kind) != kind:
            return SiteResult()  # Their contracts differ, which the comparison will say.
        rows: list[_Row] = []
        with _waiting_out_trouble():
            for name, predictions in answers:
                self._check()
                if not (kept := samples.store.get(model, name)):
                    continue
                sample = kept.about.sample
                if sample.truth is None or (sample.task, sample.input_kind) != kind:
                    continue
                try:
                    answer, body = new.worker.ask(File(), kept.data, seconds)
                except (InputError, ModelError, WorkerGoneError) as error:
                    return SiteResult(fault=_failure(old, error))
                both = predictions, answer.predictions or bytes(body)
                with suppress(InputError):
                    contest = Contest((was.task, now.task), both, sample.truth)
                    found, _ = samples.inspector.ask(contest, Contested)
                    rows.append(_Row(found, hash(repr(sample.truth)), kept.was_sent))
        # Any label can show a release to be worse. Only those that judge all of it can vouch.
        # Nor can one that has left the device speak for it, as it may have been trained on that.
        if (result := _judged(old, rows)).fault:
            return result
        result = _judged(old, unseen := [it for it in rows if not it.was_sent])
        fair = _judged(old, [it for it in unseen if it.found.is_whole and now.has_own_answers])
        return result._replace(
            vouches=result.vouches and fair.vouches, explains=result.explains and fair.explains
        )


def _judged(old: Installed, rows: list[_Row]) -> SiteResult:
    if not rows:
        return SiteResult()
    found, truths, _ = zip(*rows, strict=True)
    served, stricter = [it.served for it in found], [it.at_stricter for it in found]
    return judge_on_site(old.version, found[0].thresholds, served, stricter, truths)


def _failure(old: Installed, error: Exception) -> Problem:
    """It leaves out the error's own text, which may quote the sample."""
    how = error.summary if isinstance(error, FailedError) else "It gave no answer."
    return Problem(
        "worse", f"It fails on a sample of this device's that {old.version} answers. {how}"
    )


@contextmanager
def _waiting_out_trouble() -> Iterator[None]:
    try:
        yield
    except NotServingError as error:  # Of the disk, the inspector or the old release.
        raise ShortageError(f"It cannot yet be tried on this device's samples. {error}") from error
