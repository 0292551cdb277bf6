"""The life of a run: its folder, its signals, its ranks and its modes."""
