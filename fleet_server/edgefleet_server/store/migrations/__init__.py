"""Alembic's migrations. The server applies them when it starts."""
