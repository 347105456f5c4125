"""Runs an earlier release and a new one on the user's data, and compares them."""
