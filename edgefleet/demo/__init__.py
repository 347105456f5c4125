"""The demo: from a model to a rollout on one machine, with real photos and real agents."""
