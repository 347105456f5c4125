"""Run by Alembic, inside the transaction that `Database` opened."""

from alembic import context

context.configure(context.config.attributes["connection"])
context.run_migrations()
