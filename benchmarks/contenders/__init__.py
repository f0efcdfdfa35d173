"""Those that are measured. Nothing is imported here, so a worker loads only its own library."""
