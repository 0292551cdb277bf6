"""The machinery under the recipe's top-level files. docs/changing.md shows its layers. No name in here is a promise."""
