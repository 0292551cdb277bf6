"""Vision models. `images.py` is the model's hook, and `pictures.py` finds and checks a row's files."""
