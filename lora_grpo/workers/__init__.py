"""The user's rewards, tools and environments, which run in a process of their own: the host.

`workers`, `pool` and `process` are the trainer's side. `host`, `files` and `faults` are the host's, as is every
function that is sent there. Those import no top-level module, since the names are the user's, and nothing slow.
"""
