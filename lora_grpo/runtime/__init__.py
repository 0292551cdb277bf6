"""What surrounds a run: signals, the emergency checkpoint, atomic files and memory."""
