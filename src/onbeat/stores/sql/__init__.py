"""One store for all SQL databases, with a small module for what each does its own way."""
