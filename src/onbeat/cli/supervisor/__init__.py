"""Running nodes as child processes, for `onbeat run --processes`, `--max-runs` and `--reload`.

`supervisor` is the parent, `worker` is each child, and `children` has the links between the two.
`reloading` answers SIGHUP, and `watching` notices edits. These modules may import the shared
modules of `onbeat.cli`, but no command.
"""
