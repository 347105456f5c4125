"""Simulated fleets: real agents on a made-up runtime, or thousands of light devices."""
