"""Alerts, and the webhooks that pass them on."""
