"""Sound: decoding it, cutting it into windows, and the features that a model takes of each."""
