"""The server's keys, certificate authority and TUF repository."""
