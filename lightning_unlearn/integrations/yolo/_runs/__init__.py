"""Trainings, their checkpoints and where their weights came from."""
