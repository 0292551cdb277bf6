"""Rewards' calling conventions, and the grader."""
