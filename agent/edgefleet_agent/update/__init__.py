"""From an order to a serving model, and back again when the model misbehaves.

Each model has an installer and a supervisor, on a thread each. They do the slow work, ask
`decisions` what comes next, and make every change through the model's controller.
"""
