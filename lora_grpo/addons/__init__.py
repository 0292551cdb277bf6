"""Features that most runs do not use. Each is wired in a top-level file, and a fork can delete it."""
