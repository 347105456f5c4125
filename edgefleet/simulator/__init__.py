"""Rehearsals. Everything is the real agent, but for its runtime and its traffic."""
