"""The checks of a build besides its budget: a target's limits, and the user's likely mistakes."""
