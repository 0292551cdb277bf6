"""The two engines that meet `engine.Engine`."""
