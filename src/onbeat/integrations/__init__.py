"""onbeat inside web frameworks and their servers."""
