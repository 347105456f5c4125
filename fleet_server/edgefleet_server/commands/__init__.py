"""One-off commands to devices, and the files that come back."""
