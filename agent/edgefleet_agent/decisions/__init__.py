"""What the agent decides, without I/O. The time and all measurements arrive as arguments."""
