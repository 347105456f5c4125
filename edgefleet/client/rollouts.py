"""Starting, steering and following rollouts."""

import math
import time
from collections.abc import Callable
from typing import Any

from edgefleet.client.http import (
    PAGE_ITEMS,
    POLL_SECONDS,
    Api,
    Document,
    TimedOutError,
    UnreachableError,
    given,
    split_release,
)

SERVER_AWAY_SECONDS = 120  # A restart in mid-rollout is no reason to stop waiting.


class Rollouts(Api):
    def start_rollout(self, release: str, **plan: Any) -> Document:
        """Start a rollout.

        The plan's keys, such as select, waves and soak_seconds, are in docs/rollouts.md.
        """
        return self._whole(self._call("POST", "rollouts", json=_request(release, plan)))

    def preview_rollout(self, release: str, **plan: Any) -> Document:
        return dict(self._call("POST", "rollouts", "preview", json=_request(release, plan)))

    def rollouts(self) -> list[Document]:
        return self._list("rollouts")

    def rollout(self, rollout_id: int) -> Document:
        return self._whole(self._call("GET", "rollouts", rollout_id))

    def decisions(self, rollout_id: int) -> list[Document]:
        return self._list("rollouts", rollout_id, "decisions")

    def steer_rollout(self, rollout_id: int, verb: str) -> Document:
        """Apply a verb to a rollout: pause, resume, promote, abort, retry or rollback."""
        return self._whole(self._call("POST", "rollouts", rollout_id, "actions", verb))

    def wait_for_rollout(
        self,
        rollout_id: int,
        *,
        timeout_seconds: float | None = None,
        progress: Callable[[Document], None] = lambda rollout: None,
    ) -> Document:
        """Wait until a rollout has stopped, well or badly. A paused one is still waited for."""
        heard = time.monotonic()
        deadline = heard + (math.inf if timeout_seconds is None else timeout_seconds)
        while True:
            try:
                progress(rollout := self._call("GET", "rollouts", rollout_id, params={"limit": 0}))
                heard = time.monotonic()
                if not _is_moving(rollout):
                    return self.rollout(rollout_id)
            except UnreachableError:
                if time.monotonic() - heard > SERVER_AWAY_SECONDS:
                    raise
            if time.monotonic() > deadline:
                raise TimedOutError(
                    f"Rollout {rollout_id} has not finished in {timeout_seconds:g} s, and goes on. "
                    f"See `edgefleet rollout status {rollout_id}`."
                )
            time.sleep(POLL_SECONDS)

    def _whole(self, rollout: Document) -> Document:
        """Adds the rest of a rollout's devices, which come in pages."""
        for offset in range(PAGE_ITEMS, sum(rollout["counts"].values()), PAGE_ITEMS):
            rollout["devices"] += self._call(
                "GET", "rollouts", rollout["id"], params={"offset": offset}
            )["devices"]
        return rollout


def _request(release: str, plan: Document) -> Document:
    model, version = split_release(release)
    return given(model=model, version=version, **plan)


def _is_moving(rollout: Document) -> bool:
    """Whether a rollout is still worth waiting for.

    After a gate has failed, the outcome is known, and offline devices are not waited for.
    """
    reverting = rollout["reverting"] and rollout["state"] != "rolled-back"
    by_a_gate = any(gate["outcome"] == "fail" for gate in rollout["gates"])
    returning = rollout["reverting"] and rollout["counts"].get("rolling-back") and not by_a_gate
    return bool(rollout["state"] in ("running", "paused") or reverting or returning)
