"""Tells a copied state folder from a restarted agent. No I/O.

Each start of an agent is a new instance, and after a restart the old one never speaks again. Two
copies push each other off the broker in turn, so their instances keep coming back.
"""

from enum import Enum, auto

from msgspec.structs import replace

from edgefleet_server.store.tables.devices import AgentRun

RETURNS_THAT_MEAN_A_CLONE = 4
REMEMBERED = 16


class Verdict(Enum):
    CURRENT = auto()
    LATE = auto()  # A repeated or overtaken message.
    CLONE = auto()


def identify_run(
    seen: tuple[AgentRun, ...], instance: str, counter: int, speaking: str | None
) -> tuple[tuple[AgentRun, ...], Verdict]:
    """Records a message from one run of an agent, and says whether that run is a clone.

    `seen` is oldest first, and `speaking` is the instance that was heard last.
    """
    known = next((it for it in seen if it.instance == instance), None)
    if known is None:
        return (*seen, AgentRun(instance, counter))[-REMEMBERED:], Verdict.CURRENT
    if counter <= known.counter:
        return seen, Verdict.LATE
    now = replace(known, counter=counter, returns=known.returns + (instance != speaking))
    # Of those that take turns, the one that was here first keeps the identity.
    earlier = [it for it in seen[: seen.index(known)] if it.returns and not it.clone]
    if instance != speaking and earlier:
        now = replace(
            now, clone=now.clone or now.returns + earlier[-1].returns >= RETURNS_THAT_MEAN_A_CLONE
        )
    seen = tuple(now if it is known else it for it in seen)
    return seen, Verdict.CLONE if now.clone else Verdict.CURRENT
