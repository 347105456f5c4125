"""The loop that keeps rollouts moving. It judges from a snapshot, and writes only briefly."""

import threading
import time
from collections.abc import Sequence

from sqlmodel import col, or_, select

from edgefleet_server.batches import AIM_SECONDS
from edgefleet_server.devices import timings
from edgefleet_server.domain.states import State, Step
from edgefleet_server.fleet import Fleet, Work
from edgefleet_server.rollouts import moves, pacing, progress, sweeps
from edgefleet_server.rollouts.judge import Action
from edgefleet_server.store.tables.rollouts import Member, Rollout, Sweep

REST = 4  # Times as long as the judging took, so that a large fleet's devices get the processor.


class Driver:
    def __init__(self, fleet: Fleet, stopping: threading.Event) -> None:
        self._fleet, self._stopping = fleet, stopping

    def run_once(self) -> None:
        """Judges rollouts and runs sweeps, until no sweep is left."""
        while not self._stopping.is_set():
            started = time.monotonic()
            act_on_timings(self._fleet)
            passed = judge_all(self._fleet)
            rested = (now := time.monotonic()) + 0.05 + REST * (now - started)
            swept = False
            while not self._stopping.is_set() and (sweep := sweep_once(self._fleet)):
                swept = True
                if not sweep.online_only and time.monotonic() > max(rested, now + 1):
                    break
            if not swept:
                self._rest(rested)
            if not (swept or passed):
                return

    def reach_online(self) -> None:
        """Sweeps the online devices. It has a thread of its own, because judging takes seconds."""
        fleet = self._fleet
        if self._has_online_left():
            with fleet.database.priority.claimed():
                # A new sweep, which may be a rollback, gets a new claim.
                while not (self._stopping.is_set() or fleet.sweep_begun.is_set()):
                    sweep_once(fleet)
                    if not self._has_online_left():
                        return

    def _has_online_left(self) -> bool:
        with self._fleet.read() as work:
            return bool((sweep := sweeps.next_sweep(work)) and sweep.online_only)

    def _rest(self, until: float) -> None:
        while (left := until - time.monotonic()) > 0 and not self._stopping.wait(min(left, 0.25)):
            with self._fleet.read() as work:
                if sweeps.under_way(work):
                    return


def sweep_once(fleet: Fleet) -> Sweep | None:
    """Reconciles one batch of devices. Returns the sweep that it advanced, if there was one."""
    with fleet.read() as work:
        if not sweeps.under_way(work):
            return None
    with fleet.write() as work:
        if sweep := sweeps.next_sweep(work):
            sweeps.advance(work, sweep, sweeps.ONLINE_SECONDS if sweep.online_only else AIM_SECONDS)
        return sweep


def act_on_timings(fleet: Fleet) -> None:
    """Reconciles a model's devices once a timing or a step of a move has ended."""
    with fleet.read() as work:
        if not (timings.newly_ended(work) or moves.ended_steps(work)):
            return
    with fleet.write() as work:
        for row in (rows := timings.newly_ended(work)):
            row.is_open = False
        for step in (steps := moves.ended_steps(work)):
            moves.begin_next(work, step)
        for model in sorted({it.model for it in rows} | {it.model for it in steps}):
            sweeps.begin(work, model)


def judge_all(fleet: Fleet) -> bool:
    """Judges every moving rollout.

    Returns True if a wave passed, so that the next can be judged.
    """
    with fleet.read() as work:
        moving = _moving(work)
    return sum(_move(fleet, it) for it in moving) > 0


def _moving(work: Work) -> Sequence[int]:
    reverting = col(Rollout.reverting) & (col(Rollout.state) != State.ROLLED_BACK)
    unfinished = col(Member.state).in_([Step.PENDING, Step.WAITING])
    late = select(Member.device).where(Member.rollout == Rollout.id, unfinished).exists()
    followed = (col(Rollout.state) == State.COMPLETED) & late
    query = select(Rollout.id).where(or_(Rollout.state == State.RUNNING, reverting, followed))
    return work.db.exec(query.order_by(col(Rollout.id))).all()


def _move(fleet: Fleet, rollout_id: int) -> bool:
    with fleet.read() as work:
        seen = work.db.get_one(Rollout, rollout_id)
        paced = seen.plan.is_paced and seen.state in (State.RUNNING, State.COMPLETED)
        turns = pacing.whose_turn(work, seen) if paced else None
        judgement = progress.evaluate(work, seen) if seen.state == State.RUNNING else None
        is_back = (
            seen.reverting and seen.state != State.ROLLED_BACK and progress.is_back(work, seen)
        )
    if judgement or is_back:
        with fleet.write() as work:
            rollout = work.db.get_one(Rollout, rollout_id)
            if _stage(rollout) != _stage(seen):  # An operator was quicker.
                return False
            if judgement:
                progress.act_on(work, rollout, judgement)
            else:
                progress.end_rollback(work, rollout)
    if turns:
        pacing.give_turns(fleet, seen, turns)
    return bool(judgement and judgement.action is Action.PASS)


def _stage(it: Rollout) -> tuple[object, ...]:
    return it.state, it.wave, it.soaking_since, it.rollback_tick, it.retry_tick, it.resume_tick
