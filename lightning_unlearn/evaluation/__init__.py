"""Did it forget? Metrics and attacks on given models, judged against retraining."""

from lightning_unlearn.evaluation.comparison import evaluate
from lightning_unlearn.evaluation.likelihood_ratio import ULiRAResult
from lightning_unlearn.evaluation.measurements import Measurement, Value
from lightning_unlearn.evaluation.metric_families import uis
from lightning_unlearn.evaluation.relearn_attack import Relearning
from lightning_unlearn.evaluation.results import Evaluation
from lightning_unlearn.evaluation.scores import Performance, SampleScores, ScoringTask
from lightning_unlearn.evaluation.verdict import Verdict

__all__ = [
    "Evaluation",
    "Measurement",
    "Performance",
    "Relearning",
    "SampleScores",
    "ScoringTask",
    "ULiRAResult",
    "Value",
    "Verdict",
    "evaluate",
    "uis",
]
