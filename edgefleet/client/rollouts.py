"""Starting, steering and following rollouts."""

import math
import time
from collections.abc import Callable, Mapping, Sequence

from edgefleet.client.http import (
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
    def start_rollout(
        self,
        release: str,
        *,
        select: Mapping[str, str] | None = None,
        waves: Sequence[str] | None = None,
        soak_seconds: float | None = None,
        min_samples: int | None = None,
        limits: Mapping[str, float] | None = None,
    ) -> Document:
        """`limits` are what a device holds the release to; docs/rollouts.md lists them."""
        model, version = split_release(release)
        plan = given(select=select, waves=waves, soak_seconds=soak_seconds, min_samples=min_samples)
        body = given(model=model, version=version, limits=limits, **plan)
        return dict(self._call("POST", "rollouts", json=body))

    def rollouts(self) -> list[Document]:
        return list(self._call("GET", "rollouts"))

    def rollout(self, rollout_id: int) -> Document:
        return dict(self._call("GET", "rollouts", rollout_id))

    def steer_rollout(self, rollout_id: int, verb: str) -> Document:
        """The verbs are pause, resume, promote, abort, retry and rollback."""
        return dict(self._call("POST", "rollouts", rollout_id, verb))

    def wait_for_rollout(
        self,
        rollout_id: int,
        *,
        timeout_seconds: float | None = None,
        progress: Callable[[Document], None] = lambda rollout: None,
    ) -> Document:
        """Until it has stopped, well or badly. A paused rollout is still waited for."""
        heard = time.monotonic()
        deadline = heard + (math.inf if timeout_seconds is None else timeout_seconds)
        while True:
            try:
                progress(rollout := self.rollout(rollout_id))
                heard = time.monotonic()
                moving = rollout["state"] in ("running", "paused")
                if not moving and not rollout["counts"].get("rolling-back"):
                    return rollout
            except UnreachableError:
                if time.monotonic() - heard > SERVER_AWAY_SECONDS:
                    raise
            if time.monotonic() > deadline:
                raise TimedOutError(
                    f"Rollout {rollout_id} has not finished in {timeout_seconds:g} s, and goes on. "
                    f"See `edgefleet rollout status {rollout_id}`."
                )
            time.sleep(POLL_SECONDS)
