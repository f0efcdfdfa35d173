"""For testing applications, and stores that are written outside onbeat."""
