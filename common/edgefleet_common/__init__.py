"""What every package needs, and what knows nothing of models: errors, files, sockets and units."""
