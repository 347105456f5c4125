"""Handles what devices send: enrolments, statuses and telemetry."""
