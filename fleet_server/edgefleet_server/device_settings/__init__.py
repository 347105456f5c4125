"""Devices' settings: their changes, the waves that those go out in, and each device's document."""
