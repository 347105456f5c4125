"""The server's time, which no single reading of the system clock can make it act on for good."""
