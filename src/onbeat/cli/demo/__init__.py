"""`onbeat demo`: three real processes share one job, and one of them is killed."""
