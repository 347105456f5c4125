"""Read-only queries for the API and the dashboard, which write no SQL themselves."""
