"""The first schema."""

import sqlalchemy as sa
from alembic import op

revision = "1"
down_revision = None

# Sorted and compared by code point on both databases, whatever PostgreSQL's locale.
STRING = sa.String().with_variant(sa.String(collation="C"), "postgresql")
LARGE = sa.BigInteger().with_variant(sa.Integer(), "sqlite")
REFUSAL = "'The audit log is append-only.'"


def upgrade() -> None:
    op.create_table(
        "artifact",
        sa.Column("name", STRING, nullable=False),
        sa.Column("version", STRING, nullable=False),
        sa.Column("target", STRING, nullable=False),
        sa.Column("manifest", STRING, nullable=False),
        sa.Column("profile", sa.Text(), nullable=False),
        sa.Column("requires", sa.Text(), nullable=False),
        sa.Column("precision", STRING, nullable=False),
        sa.Column("scores", sa.Text(), nullable=False),
        sa.Column("size", LARGE, nullable=False),
        sa.Column("baseline", sa.Text(), nullable=True),
        sa.Column("figures", sa.Text(), nullable=True),
        sa.PrimaryKeyConstraint("name", "version", "target"),
    )
    op.create_table(
        "auditentry",
        sa.Column("id", sa.Integer(), nullable=False),
        sa.Column("at", sa.Float(), nullable=False),
        sa.Column("who", STRING, nullable=False),
        sa.Column("action", STRING, nullable=False),
        sa.Column("subject", STRING, nullable=False),
        sa.PrimaryKeyConstraint("id"),
    )
    op.create_index(op.f("ix_auditentry_action"), "auditentry", ["action"], unique=False)
    op.create_index(op.f("ix_auditentry_who"), "auditentry", ["who"], unique=False)
    op.create_table(
        "authority",
        sa.Column("fingerprint", STRING, nullable=False),
        sa.Column("certificate", STRING, nullable=False),
        sa.Column("predecessor", STRING, nullable=True),
        sa.Column("endorsement", STRING, nullable=True),
        sa.PrimaryKeyConstraint("fingerprint"),
    )
    op.create_table(
        "delta",
        sa.Column("result", STRING, nullable=False),
        sa.Column("base", STRING, nullable=False),
        sa.Column("sha256", STRING, nullable=False),
        sa.Column("size", LARGE, nullable=False),
        sa.PrimaryKeyConstraint("result", "base"),
    )
    op.create_index(op.f("ix_delta_sha256"), "delta", ["sha256"], unique=False)
    op.create_table(
        "device",
        sa.Column("id", STRING, nullable=False),
        sa.Column("name", STRING, nullable=False),
        sa.Column("labels", sa.Text(), nullable=False),
        sa.Column("granted", sa.Text(), nullable=False),
        sa.Column("pins", sa.Text(), nullable=False),
        sa.Column("approved", sa.Boolean(), nullable=False),
        sa.Column("public_key", STRING, nullable=False),
        sa.Column("certificate", STRING, nullable=False),
        sa.Column("authority", STRING, nullable=False),
        sa.Column("certificate_expires", sa.Float(), nullable=False),
        sa.Column("enrolled", sa.Float(), nullable=False),
        sa.Column("revoked", sa.Float(), nullable=True),
        sa.Column("muted_until", sa.Float(), nullable=False),
        sa.Column("bytes_per_second", LARGE, nullable=True),
        sa.Column("hello", sa.Text(), nullable=False),
        sa.Column("hello_digest", STRING, nullable=False),
        sa.Column("status", sa.Text(), nullable=True),
        sa.Column("sightings", sa.Text(), nullable=False),
        sa.Column("last_seen", sa.Float(), nullable=True),
        sa.Column("online_until", sa.Float(), nullable=False),
        sa.Column("missed", sa.Boolean(), nullable=False),
        sa.Column("vitals", sa.Text(), nullable=True),
        sa.Column("benchmarks", sa.Text(), nullable=False),
        sa.Column("benchmarks_done", LARGE, nullable=False),
        sa.Column("windows", sa.Text(), nullable=False),
        sa.Column("imported_through", STRING, nullable=True),
        sa.Column("sequence", LARGE, nullable=False),
        sa.Column("benchmark", LARGE, nullable=False),
        sa.Column("issued", LARGE, nullable=False),
        sa.PrimaryKeyConstraint("id"),
        sa.UniqueConstraint("public_key"),
    )
    op.create_index(
        "ix_device_list",
        "device",
        ["revoked", "name", "id", "approved", "online_until", "last_seen"],
        unique=False,
    )
    op.create_index(op.f("ix_device_muted_until"), "device", ["muted_until"], unique=False)
    op.create_index(op.f("ix_device_name"), "device", ["name"], unique=False)
    op.create_table(
        "expected",
        sa.Column("name", STRING, nullable=False),
        sa.Column("labels", sa.Text(), nullable=False),
        sa.PrimaryKeyConstraint("name"),
    )
    op.create_table(
        "group",
        sa.Column("name", STRING, nullable=False),
        sa.Column("select", sa.Text(), nullable=False),
        sa.PrimaryKeyConstraint("name"),
    )
    op.create_table(
        "invitation",
        sa.Column("id", sa.Integer(), nullable=False),
        sa.Column("sha256", STRING, nullable=False),
        sa.Column("uses_left", sa.Integer(), nullable=False),
        sa.Column("expires", sa.Float(), nullable=False),
        sa.Column("labels", sa.Text(), nullable=False),
        sa.Column("needs_approval", sa.Boolean(), nullable=False),
        sa.Column("created", sa.Float(), nullable=False),
        sa.PrimaryKeyConstraint("id"),
        sa.UniqueConstraint("sha256"),
    )
    op.create_table(
        "modelfile",
        sa.Column("sha256", STRING, nullable=False),
        sa.Column("name", STRING, nullable=False),
        sa.Column("version", STRING, nullable=False),
        sa.Column("tensor_map", STRING, nullable=True),
        sa.PrimaryKeyConstraint("sha256", "name", "version"),
    )
    op.create_table(
        "release",
        sa.Column("name", STRING, nullable=False),
        sa.Column("version", STRING, nullable=False),
        sa.Column("published", sa.Float(), nullable=False),
        sa.Column("withdrawn", sa.Float(), nullable=True),
        sa.Column("collected", sa.Float(), nullable=True),
        sa.Column("exported_until", sa.Float(), nullable=False),
        sa.Column("restriction", sa.Text(), nullable=False),
        sa.PrimaryKeyConstraint("name", "version"),
    )
    op.create_table(
        "restoration",
        sa.Column("at", sa.Float(), nullable=False),
        sa.Column("root_version", sa.Integer(), nullable=False),
        sa.PrimaryKeyConstraint("at"),
    )
    op.create_table(
        "rollout",
        sa.Column("id", sa.Integer(), nullable=False),
        sa.Column("model", STRING, nullable=False),
        sa.Column("version", STRING, nullable=False),
        sa.Column("plan", sa.Text(), nullable=False),
        sa.Column("state", STRING, nullable=False),
        sa.Column("reason", STRING, nullable=False),
        sa.Column("wave", sa.Integer(), nullable=False),
        sa.Column("waves", sa.Integer(), nullable=False),
        sa.Column("soaking_since", sa.Float(), nullable=True),
        sa.Column("wave_began", sa.Float(), nullable=False),
        sa.Column("awaits_approval", sa.Boolean(), nullable=False),
        sa.Column("findings", sa.Text(), nullable=False),
        sa.Column("gist", STRING, nullable=False),
        sa.Column("followed", sa.Boolean(), nullable=False),
        sa.Column("reverting", sa.Boolean(), nullable=False),
        sa.Column("created", sa.Float(), nullable=False),
        sa.PrimaryKeyConstraint("id"),
    )
    op.create_index(op.f("ix_rollout_state"), "rollout", ["state"], unique=False)
    op.create_table(
        "signedmetadata",
        sa.Column("role", STRING, nullable=False),
        sa.Column("version", sa.Integer(), nullable=False),
        sa.Column("text", STRING, nullable=False),
        sa.PrimaryKeyConstraint("role", "version"),
    )
    op.create_table(
        "total",
        sa.Column("start", LARGE, nullable=False),
        sa.Column("span", sa.Integer(), nullable=False),
        sa.Column("model", STRING, nullable=False),
        sa.Column("version", STRING, nullable=False),
        sa.Column("target", STRING, nullable=False),
        sa.Column("stats", sa.Text(), nullable=False),
        sa.PrimaryKeyConstraint("start", "span", "model", "version", "target"),
    )
    op.create_table(
        "user",
        sa.Column("name", STRING, nullable=False),
        sa.Column("role", STRING, nullable=False),
        sa.Column("password", STRING, nullable=False),
        sa.Column("created", sa.Float(), nullable=False),
        sa.PrimaryKeyConstraint("name"),
    )
    op.create_table(
        "visit",
        sa.Column("sha256", STRING, nullable=False),
        sa.Column("token", STRING, nullable=False),
        sa.Column("is_link", sa.Boolean(), nullable=False),
        sa.Column("expires", sa.Float(), nullable=False),
        sa.PrimaryKeyConstraint("sha256"),
    )
    op.create_table(
        "webhook",
        sa.Column("id", sa.Integer(), nullable=False),
        sa.Column("url", STRING, nullable=False),
        sa.Column("secret", STRING, nullable=False),
        sa.Column("problem", STRING, nullable=True),
        sa.PrimaryKeyConstraint("id"),
    )
    op.create_table(
        "alert",
        sa.Column("id", sa.Integer(), nullable=False),
        sa.Column("code", STRING, nullable=False),
        sa.Column("device", STRING, nullable=True),
        sa.Column("rollout", sa.Integer(), nullable=True),
        sa.Column("message", STRING, nullable=False),
        sa.Column("raised", sa.Float(), nullable=False),
        sa.Column("acknowledged", sa.Float(), nullable=True),
        sa.Column("resolved", sa.Float(), nullable=True),
        sa.ForeignKeyConstraint(["device"], ["device.id"]),
        sa.ForeignKeyConstraint(["rollout"], ["rollout.id"]),
        sa.PrimaryKeyConstraint("id"),
    )
    op.create_index(op.f("ix_alert_device"), "alert", ["device"], unique=False)
    op.create_index("ix_alert_open", "alert", ["resolved", "acknowledged", "code"], unique=False)
    op.create_table(
        "apitoken",
        sa.Column("sha256", STRING, nullable=False),
        sa.Column("name", STRING, nullable=False),
        sa.Column("role", STRING, nullable=False),
        sa.Column("user", STRING, nullable=True),
        sa.Column("created", sa.Float(), nullable=False),
        sa.Column("expires", sa.Float(), nullable=True),
        sa.ForeignKeyConstraint(["user"], ["user.name"]),
        sa.PrimaryKeyConstraint("sha256"),
    )
    op.create_table(
        "decision",
        sa.Column("id", sa.Integer(), nullable=False),
        sa.Column("rollout", sa.Integer(), nullable=False),
        sa.Column("at", sa.Float(), nullable=False),
        sa.Column("wave", sa.Integer(), nullable=False),
        sa.Column("action", STRING, nullable=False),
        sa.Column("sentence", STRING, nullable=False),
        sa.Column("findings", sa.Text(), nullable=False),
        sa.ForeignKeyConstraint(["rollout"], ["rollout.id"]),
        sa.PrimaryKeyConstraint("id"),
    )
    op.create_index(op.f("ix_decision_rollout"), "decision", ["rollout"], unique=False)
    op.create_table(
        "delivery",
        sa.Column("id", STRING, nullable=False),
        sa.Column("webhook", sa.Integer(), nullable=False),
        sa.Column("body", STRING, nullable=False),
        sa.Column("due", sa.Float(), nullable=False),
        sa.Column("tries", sa.Integer(), nullable=False),
        sa.ForeignKeyConstraint(["webhook"], ["webhook.id"]),
        sa.PrimaryKeyConstraint("id"),
    )
    op.create_index(op.f("ix_delivery_due"), "delivery", ["due"], unique=False)
    op.create_table(
        "deviceevent",
        sa.Column("id", LARGE, nullable=False),
        sa.Column("device", STRING, nullable=False),
        sa.Column("at", sa.Float(), nullable=False),
        sa.Column("code", STRING, nullable=False),
        sa.Column("message", STRING, nullable=False),
        sa.Column("model", STRING, nullable=True),
        sa.Column("version", STRING, nullable=True),
        sa.ForeignKeyConstraint(["device"], ["device.id"]),
        sa.PrimaryKeyConstraint("id"),
    )
    op.create_index(op.f("ix_deviceevent_at"), "deviceevent", ["at"], unique=False)
    op.create_index(op.f("ix_deviceevent_device"), "deviceevent", ["device"], unique=False)
    op.create_table(
        "intent",
        sa.Column("device", STRING, nullable=False),
        sa.Column("model", STRING, nullable=False),
        sa.Column("order", sa.Text(), nullable=False),
        sa.Column("rollout", sa.Integer(), nullable=True),
        sa.ForeignKeyConstraint(["device"], ["device.id"]),
        sa.ForeignKeyConstraint(["rollout"], ["rollout.id"]),
        sa.PrimaryKeyConstraint("device", "model"),
    )
    op.create_table(
        "member",
        sa.Column("rollout", sa.Integer(), nullable=False),
        sa.Column("device", STRING, nullable=False),
        sa.Column("wave", sa.Integer(), nullable=False),
        sa.Column("state", STRING, nullable=False),
        sa.Column("reason", STRING, nullable=False),
        sa.Column("target", STRING, nullable=True),
        sa.Column("before", sa.Text(), nullable=True),
        sa.Column("bytes_earlier", LARGE, nullable=False),
        sa.Column("bytes_now", LARGE, nullable=False),
        sa.Column("excused", sa.Boolean(), nullable=False),
        sa.Column("sampled", sa.Boolean(), nullable=False),
        sa.Column("past", sa.Text(), nullable=False),
        sa.Column("old", sa.Text(), nullable=False),
        sa.Column("new", sa.Text(), nullable=False),
        sa.ForeignKeyConstraint(["device"], ["device.id"]),
        sa.ForeignKeyConstraint(["rollout"], ["rollout.id"]),
        sa.PrimaryKeyConstraint("rollout", "device"),
    )
    op.create_index(op.f("ix_member_device"), "member", ["device"], unique=False)
    op.create_index(
        "ix_member_progress", "member", ["rollout", "state", "wave", "device"], unique=False
    )
    op.create_table(
        "outage",
        sa.Column("id", sa.Integer(), nullable=False),
        sa.Column("device", STRING, nullable=False),
        sa.Column("model", STRING, nullable=False),
        sa.Column("version", STRING, nullable=False),
        sa.Column("target", STRING, nullable=False),
        sa.Column("began", sa.Float(), nullable=False),
        sa.Column("ended", sa.Float(), nullable=True),
        sa.ForeignKeyConstraint(["device"], ["device.id"]),
        sa.PrimaryKeyConstraint("id"),
    )
    op.create_index(op.f("ix_outage_device"), "outage", ["device"], unique=False)
    op.create_table(
        "received",
        sa.Column("device", STRING, nullable=False),
        sa.Column("record", STRING, nullable=False),
        sa.Column("at", sa.Float(), nullable=False),
        sa.ForeignKeyConstraint(["device"], ["device.id"]),
        sa.PrimaryKeyConstraint("device", "record"),
    )
    op.create_table(
        "rollup",
        sa.Column("device", STRING, nullable=False),
        sa.Column("span", sa.Integer(), nullable=False),
        sa.Column("start", LARGE, nullable=False),
        sa.Column("model", STRING, nullable=False),
        sa.Column("version", STRING, nullable=False),
        sa.Column("target", STRING, nullable=False),
        sa.Column("stats", sa.Text(), nullable=False),
        sa.ForeignKeyConstraint(["device"], ["device.id"]),
        sa.PrimaryKeyConstraint("device", "span", "start", "model", "version", "target"),
    )
    op.create_index("ix_rollup_period", "rollup", ["span", "start"], unique=False)
    op.create_table(
        "standing",
        sa.Column("device", STRING, nullable=False),
        sa.Column("model", STRING, nullable=False),
        sa.Column("version", STRING, nullable=True),
        sa.Column("target", STRING, nullable=True),
        sa.Column("wanted", STRING, nullable=True),
        sa.Column("state", STRING, nullable=False),
        sa.ForeignKeyConstraint(["device"], ["device.id"]),
        sa.PrimaryKeyConstraint("device", "model"),
    )
    op.create_table(
        "usage",
        sa.Column("device", STRING, nullable=False),
        sa.Column("span", sa.Integer(), nullable=False),
        sa.Column("start", LARGE, nullable=False),
        sa.Column("seconds", sa.Float(), nullable=False),
        sa.Column("cpu_seconds", sa.Float(), nullable=False),
        sa.Column("powered_seconds", sa.Float(), nullable=False),
        sa.Column("joules", sa.Float(), nullable=False),
        sa.Column("celsius", sa.Float(), nullable=True),
        sa.ForeignKeyConstraint(["device"], ["device.id"]),
        sa.PrimaryKeyConstraint("device", "span", "start"),
    )
    op.create_index("ix_usage_period", "usage", ["span", "start"], unique=False)
    _guard_the_audit_log()


def _guard_the_audit_log() -> None:
    if op.get_bind().dialect.name == "sqlite":
        for deed in ("UPDATE", "DELETE"):
            op.execute(
                f"CREATE TRIGGER audit_no_{deed.lower()} BEFORE {deed} ON auditentry "
                f"BEGIN SELECT RAISE(ABORT, {REFUSAL}); END"
            )
        return
    op.execute(
        "CREATE FUNCTION audit_refuse() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN "
        f"RAISE integrity_constraint_violation USING MESSAGE = {REFUSAL}; END $$"
    )
    op.execute(
        "CREATE TRIGGER audit_no_change BEFORE UPDATE OR DELETE OR TRUNCATE ON auditentry "
        "EXECUTE FUNCTION audit_refuse()"
    )
