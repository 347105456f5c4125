"""Who may say what. Releases are targets of a TUF repository; assignments are DSSE envelopes."""
