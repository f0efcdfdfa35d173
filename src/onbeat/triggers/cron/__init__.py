"""Cron: `dialects` reads text into a wall-clock `pattern`, and `schedule` places it in a zone."""
