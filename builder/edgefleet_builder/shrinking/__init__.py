"""Makes a model smaller than its source, where quantising alone does not reach `min_speedup`."""
