"""Makes known answers that pass honest differences between processors and stop real faults."""
