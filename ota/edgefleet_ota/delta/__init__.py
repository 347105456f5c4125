"""Deltas that know about tensors. The server makes them; a device applies them without a parser."""
