"""Time in which a trigger does not fire: whole `days`, `times` of day, and their combinations."""
