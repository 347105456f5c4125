"""Run by Alembic, inside the transaction that `Database` opened."""

from alembic import context

from fleet_server.store.tables import Table

context.configure(context.config.attributes["connection"], target_metadata=Table.metadata)
context.run_migrations()
