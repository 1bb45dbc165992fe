"""Training on the kvstore: joining a job, stepping, checkpoints, models, recipes and reports."""
