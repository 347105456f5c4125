"""A device's settings: their keys and values, and the signed document that carries them."""
