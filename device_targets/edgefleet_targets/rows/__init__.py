"""Rows of named readings, such as a machine's sensors give."""
