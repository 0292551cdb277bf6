"""Tools, environments, and the tokens that stand between the turns of an episode."""
