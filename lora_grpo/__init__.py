"""The machinery under the recipe's top-level files.

docs/how_it_works.md shows its layers. No name in here is a promise.
"""
