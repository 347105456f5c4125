"""All hardware knowledge: target profiles, probing, runtime adapters and the pipeline."""
