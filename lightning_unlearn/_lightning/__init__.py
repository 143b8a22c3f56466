"""Working with a user's Trainer: child Trainers, checkpoints, settings and hooks."""
