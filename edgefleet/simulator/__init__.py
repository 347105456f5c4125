"""Rehearsals, with real agents on a made-up runtime, or with thousands of light devices."""
