"""What a device should run is derived from facts, which the states of 0.1.0 give here."""

import json
from itertools import groupby
from typing import Any

import sqlalchemy as sa
from alembic import op

from edgefleet_server.store.migrations.versions.first import STRING

revision = "6"
down_revision = "5"

_STATEMENTS = (
    # A member that had the release and was passed by is known only by these reasons.
    """UPDATE member SET arrived = true WHERE state IN ('updated', 'rolled-back')
        OR (state = 'superseded' AND reason = 'It is not on this release.')
        OR (state = 'failed' AND reason = 'It was withdrawn.')
        OR (state = 'failed' AND reason LIKE '%no earlier release to go back to%')""",
    "UPDATE member SET ordered = true WHERE state NOT IN ('pending', 'skipped')",
    """UPDATE rollout SET state = 'withdrawn', reason = 'The release was withdrawn.'
        WHERE NOT reverting AND EXISTS (SELECT 1 FROM release WHERE withdrawn IS NOT NULL
            AND name = rollout.model AND release.version = rollout.version)""",
    # So that devices which were left on a release that was taken back now leave it.
    """INSERT INTO sweep (model, urgent, online_only, after)
        SELECT DISTINCT model, false, false, '' FROM rollout""",
)
_MEMBERS = """SELECT m.device, d.status, r.model, r.id, r.version, r.is_pin, m.arrived, m.before
    FROM member m JOIN rollout r ON r.id = m.rollout JOIN device d ON d.id = m.device
    WHERE m.state NOT IN ('pending', 'skipped') AND d.status IS NOT NULL
    ORDER BY m.device, r.model, r.id DESC"""


def upgrade() -> None:
    op.create_table(
        "sweep",
        sa.Column("model", STRING, nullable=False),
        sa.Column("urgent", sa.Boolean(), nullable=False),
        sa.Column("online_only", sa.Boolean(), nullable=False),
        sa.Column("after", STRING, nullable=False),
        sa.PrimaryKeyConstraint("model"),
    )
    op.add_column("device", sa.Column("courses", sa.Text(), nullable=False, server_default="{}"))
    for table, name in (("rollout", "is_pin"), ("member", "ordered"), ("member", "arrived")):
        op.add_column(
            table, sa.Column(name, sa.Boolean(), nullable=False, server_default=sa.false())
        )
    for name in ("begun_tick", "rollback_tick", "retry_tick", "resume_tick"):
        op.add_column("rollout", sa.Column(name, sa.Integer(), nullable=False, server_default="0"))
    op.add_column("member", sa.Column("tick", sa.Integer(), nullable=False, server_default="0"))
    op.add_column("rollout", sa.Column("rollback_group", sa.Text(), nullable=True))
    _number_the_rollouts()
    for statement in _STATEMENTS:
        op.get_bind().execute(sa.text(statement))
    _keep_what_bundles_brought()


def _number_the_rollouts() -> None:
    """Starts, retries and rollbacks get ticks in the order of their times."""
    run = op.get_bind().execute
    decided = "SELECT rollout, action, max(at) FROM decision GROUP BY rollout, action"
    times = {(rollout, action): at for rollout, action, at in run(sa.text(decided))}
    events: list[tuple[float, int, str]] = []
    query = "SELECT id, created, reverting, followed, plan FROM rollout"
    for rollout, created, reverting, followed, text in run(sa.text(query)).all():
        back = max(times.get((rollout, it), 0) for it in ("rollback", "halt"))
        again = times.get((rollout, "retry"), 0) if (rollout, "rolled-back") in times else 0
        begun = max(created, again)
        events.append((begun, rollout, "begun_tick"))
        if reverting:
            events.append((max(back, begun), rollout, "rollback_tick"))
        plan = json.loads(text)
        if reverting and plan["group"]:
            group = '(SELECT "select" FROM "group" WHERE name = :group)'
            update = sa.text(f"UPDATE rollout SET rollback_group = {group} WHERE id = :id")
            run(update, {"group": plan["group"], "id": rollout})
        as_a_pin = not (plan["soak_seconds"] or plan["min_samples"] or plan["roll_back"])
        if not followed and as_a_pin and list(plan["select"]) == ["name"]:
            run(sa.text("UPDATE rollout SET is_pin = true WHERE id = :id"), {"id": rollout})
    for tick, (_, rollout, column) in enumerate(sorted(events), 1):
        update = sa.text(f"UPDATE rollout SET {column} = :tick WHERE id = :id")
        run(update, {"tick": tick, "id": rollout})


def _keep_what_bundles_brought() -> None:
    """No rollout explains such a release, and the device must not be sent an older one for that."""
    run = op.get_bind().execute
    tick = run(sa.text("SELECT max(rollback_tick) FROM rollout")).scalar() or 0
    exported = run(sa.text("SELECT name, version FROM release WHERE exported_until > 0"))
    bundled = set(map(tuple, exported))
    ordered = set(map(tuple, run(sa.text("SELECT device, model FROM intent"))))
    members = run(sa.text(_MEMBERS))
    changes = []
    for (device, status), rows in groupby(members, key=lambda it: (it.device, it.status)):
        reported, courses = json.loads(status)["models"], {}
        for model, its in groupby(rows, key=lambda it: it.model):
            parts = list(its)
            found = _had_before(parts)
            serving = (reported.get(model, {}).get("serving") or {}).get("version")
            if serving and (device, model) not in ordered:
                # A bundle removed its order only if it was made later, so after any rollback.
                by_pin = any(it.is_pin and it.version == serving for it in parts)
                later = (model, serving) in bundled and not by_pin
                after = max((it.id for it in parts if not it.is_pin), default=0)
                found.insert(0, {"version": serving, "after": after, "tick": tick * later})
            if found:
                courses[model] = {"found": found[:8], "served": serving}
        changes += [{"courses": json.dumps(courses), "id": device}] * bool(courses)
    if changes:
        run(sa.text("UPDATE device SET courses = :courses WHERE id = :id"), changes)


def _had_before(parts: list[Any]) -> list[dict[str, Any]]:
    """What it had before each rollout, and that none had brought. Newest first."""
    brought = {it.version for it in parts if it.arrived}
    had = ((it.id, json.loads(it.before)["version"]) for it in parts if it.before)
    return [{"version": it, "after": rollout - 1} for rollout, it in had if it not in brought]
