"""The command line, files of options, and what a launch inherits from an earlier run."""
