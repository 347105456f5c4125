"""What a new board is given: a line to paste, the script that it fetches, and wheels."""
