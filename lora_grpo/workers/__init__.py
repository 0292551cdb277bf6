"""The user's rewards, tools, environments and agents run in a process of their own: the host.

There a call can be stopped, or killed, without harm to the trainer, and the user's files can have any names.

    the trainer's side   `workers` loads and calls, `process` keeps time and restarts, `user_rewards` makes arguments
    the host's side      `host` runs the calls, `user_files` imports, `conventions` calls rewards, `faults` tells errors

The trainer never imports the user's code. It knows each function or class by a *handle*, its place in
`user_files.loaded`. The host's side, and every function that is sent there, imports nothing slow and no top-level
module, since those names are the user's.
"""
