"""What the builder checks beside accuracy: a target's limits, and the user's likely mistakes."""
