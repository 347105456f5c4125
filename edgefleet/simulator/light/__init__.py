"""Light devices, for load. To a server they are agents, but they store and run no model."""
