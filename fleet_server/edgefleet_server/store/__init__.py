"""What the server keeps: a database, and files named by their hash."""
