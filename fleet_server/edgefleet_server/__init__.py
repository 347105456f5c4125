"""The fleet server: registry, devices, rollouts, telemetry and the API."""
