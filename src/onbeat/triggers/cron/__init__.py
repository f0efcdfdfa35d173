"""The language of cron expressions, with no time zone.

`dialects` parses a whole expression, using `fields` for each field, into the `pattern` of wall
times that it matches. `foreign` has advice for the schedules of other systems. Of the other
modules of `triggers`, the package may import only `offsets`.
"""
