"""Running the user's code and the grader: loading, calling conventions and time limits."""
