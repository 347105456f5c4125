"""A worker that takes several requests at once, each over a link of its own."""

import threading

from edgefleet_agent.serving.wire import Answer, Payload, Question
from edgefleet_agent.serving.worker import NOBODY, Caller, ProcessWorker, Worker


def with_lanes(worker: Worker) -> Worker:
    if not (isinstance(worker, ProcessWorker) and worker.loaded.lanes > 1):
        return worker
    try:
        return _Lanes([worker, *worker.more_lanes()])
    except BaseException:
        worker.stop()
        raise


class _Lanes:
    def __init__(self, lanes: list[ProcessWorker]) -> None:
        self.loaded, self._lanes = lanes[0].loaded, lanes
        self._free, self._changed = set(range(len(lanes))), threading.Condition()

    @property
    def killed_by_input(self) -> bool:
        return any(it.killed_by_input for it in self._lanes)

    def ask(
        self, question: Question, data: Payload, seconds: float, caller: Caller = NOBODY
    ) -> tuple[Answer, memoryview]:
        with self._changed:
            self._changed.wait_for(lambda: self._free)
            # The first, so that a comparison stays in the lane that holds its state.
            self._free.remove(lane := min(self._free))
        try:
            return self._lanes[lane].ask(question, data, seconds, caller)
        finally:
            with self._changed:
                self._free.add(lane)
                self._changed.notify()

    def death(self) -> str | None:
        return next(filter(None, (it.cause for it in self._lanes)), None) or self._lanes[0].death()

    def memory_bytes(self) -> int:
        return max(it.memory_bytes() for it in self._lanes)

    def promote(self) -> None:
        self._lanes[0].promote()

    def abort(self) -> None:
        for lane in self._lanes:
            lane.abort()

    def stop(self) -> None:
        for lane in self._lanes:
            lane.cancel()
        with self._changed:
            self._changed.wait_for(lambda: len(self._free) == len(self._lanes))
        for lane in self._lanes:
            lane.stop()
