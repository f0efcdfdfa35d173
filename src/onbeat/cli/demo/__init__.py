"""`onbeat demo`, in its two forms.

The plain demo kills one of three processes that share a job: `command` directs it, `node` is each
process, and `views` draws it. With `--console`, `showcase` serves the console for the jobs of
`shop`, after `past` has given them a history, and `storefront` answers its HTTP job. `cluster`
starts the processes of both. These modules may import the rest of `onbeat.cli`, except for `app`.
"""
