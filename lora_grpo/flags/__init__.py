"""How flags, files and a saved run become `options.Options`. Nothing in here imports torch."""
