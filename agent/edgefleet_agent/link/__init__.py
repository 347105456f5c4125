"""Talking to the fleet server. Serving never waits for anything here."""
