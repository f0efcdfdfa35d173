"""Time in which a trigger does not fire: `dates`, recurring `days` and `times` of day."""
