"""Moving named objects to a device, in chunks that any broker carries."""
