"""Operators' changes that reach across devices, releases and rollouts."""
