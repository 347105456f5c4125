"""Cameras that the agent reads by itself, each in a process of its own."""
