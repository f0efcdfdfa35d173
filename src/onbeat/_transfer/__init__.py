"""Copies, backups and restores of a namespace.

All three are one stream of items, which `stream` defines. `reading` makes the stream from a store,
`loading` fills a store from it, `files` writes it to a backup and reads it back, and `copying`
feeds the first to the second. What they must remember of each record is in a temporary database,
so that their memory does not grow with the store.

This package may import the layers below the application's.
"""
