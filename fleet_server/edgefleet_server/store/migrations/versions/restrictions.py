"""A restriction belongs to a model, and a device may download only what it was ordered to run."""

import json
import time
from collections import defaultdict
from collections.abc import Iterator
from itertools import islice

import sqlalchemy as sa
from alembic import op

from edgefleet_server.store.migrations.versions.first import STRING

revision = "4"
down_revision = "3"

Restriction = dict[str, list[str]]


def upgrade() -> None:
    _restrict_models()
    permit = op.create_table(
        "permit",
        sa.Column("device", STRING, nullable=False),
        sa.Column("model", STRING, nullable=False),
        sa.Column("version", STRING, nullable=False),
        sa.Column("manifest", STRING, nullable=False),
        sa.ForeignKeyConstraint(["device"], ["device.id"]),
        sa.PrimaryKeyConstraint("device", "model", "version", "manifest"),
    )
    rows = (dict(zip(permit.c.keys(), it, strict=True)) for it in _ordered_before())
    while some := list(islice(rows, 1000)):
        op.bulk_insert(permit, some)


def _restrict_models() -> None:
    """Where the versions differed, the strictest holds, and an alert says so."""
    run, by_model = op.get_bind().execute, defaultdict(list)
    for name, text in run(sa.text("SELECT name, restriction FROM release ORDER BY published")):
        by_model[name].append(json.loads(text))
    for name, restrictions in by_model.items():
        strictest = _strictest(restrictions)
        if all(it == strictest for it in restrictions):
            continue
        update = sa.text("UPDATE release SET restriction = :text WHERE name = :name")
        run(update, {"text": json.dumps(strictest), "name": name})
        places = " and ".join(f"{key}={','.join(values)}" for key, values in strictest.items())
        message = (
            f"The versions of {name} were restricted differently. Now all are only for {places}. "
            f"To change that, run `edgefleet release restrict {name}`."
        )
        alert = "INSERT INTO alert (code, message, raised) VALUES ('restricted', :message, :now)"
        run(sa.text(alert), {"message": message, "now": time.time()})


def _strictest(oldest_first: list[Restriction]) -> Restriction:
    """For each key, the values that all allow. If they share none, the newer one's."""
    merged: Restriction = {}
    for restriction in oldest_first:
        for key, values in restriction.items():
            merged[key] = [it for it in values if it in merged.get(key, values)] or values
    return merged


def _ordered_before() -> Iterator[tuple[str, str, str, str]]:
    """Past orders were not kept. A rollout that took a device, or a bundle, stands for one."""
    run, manifests = op.get_bind().execute, defaultdict(list)
    for name, version, manifest in run(sa.text("SELECT name, version, manifest FROM artifact")):
        manifests[name, version].append(manifest)
    exported = set(
        map(tuple, run(sa.text("SELECT name, version FROM release WHERE exported_until > 0")))
    )
    taken = (
        "SELECT m.device, r.model, r.version FROM member m JOIN rollout r ON r.id = m.rollout "
        "WHERE m.state NOT IN ('pending', 'skipped') AND m.target IS NOT NULL"
    )
    ordered = set(map(tuple, run(sa.text(taken))))
    for device, model, order in run(sa.text('SELECT device, model, "order" FROM intent')):
        ordered.add((device, model, json.loads(order).get("version")))
    statuses = sa.text("SELECT id, status FROM device WHERE status IS NOT NULL")
    for device, status in run(statuses) if exported else ():
        for model, it in json.loads(status)["models"].items():
            held = [(it.get("serving") or {}).get("version"), *it.get("held", ())]
            ordered |= {
                (device, model, version) for version in held if (model, version) in exported
            }
    for device, model, version in ordered:
        yield from ((device, model, version, it) for it in manifests[model, version])
