"""From a camera's answers to tracks and events. No I/O: time arrives as an argument.

It is plain Python, so that it can live in the agent's main process, and outlast any worker.
"""
