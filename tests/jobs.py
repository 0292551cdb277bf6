"""A fixture that runs many jobs in one process runs only those that the selected tests read."""


def reads(*names):
    """Mark a test with its jobs. A name may hold the test's parameters, as in "{family} idle"."""

    def mark(test):
        test.reads = names
        return test

    return mark


def needed(request, jobs):
    """Those of `jobs` that the selected tests of the fixture's module read, in their order."""
    names = set()
    for item in request.session.items:
        if item.path == request.path:
            parameters = item.callspec.params if hasattr(item, "callspec") else {}
            names |= {name.format(**parameters) for name in getattr(item.function, "reads", ())}
    return {name: job for name, job in jobs.items() if name in names}
