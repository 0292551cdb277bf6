"""What a run records: metrics, evaluations, replies and the model card."""
