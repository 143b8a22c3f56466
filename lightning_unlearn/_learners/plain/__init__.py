"""The learner that fits one model on all rows, and redoes all of it for a deletion."""

from lightning_unlearn._learners.plain.learner import PlainLearner

__all__ = ["PlainLearner"]
