"""The grader behind the reward `accuracy`: which answer a reply gives, and whether it equals the gold one.

`thinking` takes the thoughts out, `answers` finds the answer in the rest, and `equality` compares it, with the help of
`notation` and `units`. Nothing here needs torch, so a user's reward may import it.
"""
