"""Recipes: the user's set-up as a function, with which the library builds the twin itself."""

from lightning_unlearn.recipe.comparison import Comparison, MethodTrial
from lightning_unlearn.recipe.method_comparison import compare
from lightning_unlearn.recipe.queue import serve_queue
from lightning_unlearn.recipe.queue_result import ModelOutcome, QueueResult
from lightning_unlearn.recipe.recipe import Recipe
from lightning_unlearn.recipe.run import Run, Setup
from lightning_unlearn.recipe.twin_test import TwinTest

__all__ = [
    "Comparison",
    "MethodTrial",
    "ModelOutcome",
    "QueueResult",
    "Recipe",
    "Run",
    "Setup",
    "TwinTest",
    "compare",
    "serve_queue",
]
