"""What the fleet does, in numbers, and what needs an operator."""
