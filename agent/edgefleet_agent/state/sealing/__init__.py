"""Encrypts what a device stores, with one data key that only its TPM can give back.

Each store reads both forms of its data, plain and sealed, and writes the form that the vault asks
for. So a conversion can be cut short anywhere. Data that is sealed while the key is away is never
taken for damaged: whatever needs it raises `LockedError`, and is tried again.
"""
