"""The broker, and the server's side of every MQTT conversation."""
