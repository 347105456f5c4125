"""What the server and its devices agree on: formats, messages, topics, trust and transfer."""
