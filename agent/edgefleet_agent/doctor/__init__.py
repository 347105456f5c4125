"""Checks that the agent can use its runtimes, accelerators and cameras, and names each mend."""
