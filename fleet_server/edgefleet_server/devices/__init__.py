"""Who is in the fleet, what each device says, and what it is told."""
