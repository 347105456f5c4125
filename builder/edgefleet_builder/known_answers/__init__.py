"""Makes known answers, which allow for rounding differences between processors but catch faults."""
