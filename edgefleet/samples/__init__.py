"""Samples from the field on the operator's machine: export, import, and use in builds."""
