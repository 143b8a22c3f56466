"""What every learner shares, and the one that fits a model in one piece."""

# Importing a learner registers it.
from lightning_unlearn._learners import plain as plain
