"""Episodes of tools, environments and agents."""
