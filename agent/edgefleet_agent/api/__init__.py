"""The local HTTP API, for applications on the device."""
