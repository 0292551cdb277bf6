"""The built-in engine's inside: which replies are decoded together, their caches, and the draw of a token."""
