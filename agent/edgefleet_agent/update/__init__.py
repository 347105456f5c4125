"""From an assignment to a serving model, and back again when the model misbehaves."""
