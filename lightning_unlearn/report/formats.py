"""Numbers and hashes as people read them."""

from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from typing import Any

ROLES = ("original", "unlearned", "retrained")


def number(value: float, measurement: Mapping[str, Any]) -> str:
    """A value in the way that suits its metric."""
    if measurement["fraction"]:
        return f"{value:.1%}"
    if value == 0 or 0.001 <= abs(value) < 10 or measurement["name"].endswith("_auc"):
        return f"{value:.3f}"
    return f"{value:.1f}" if 10 <= abs(value) < 1e5 else f"{value:.2g}"


def difference(value: float, measurement: Mapping[str, Any], sign: str = "+") -> str:
    """A gap. That between two percentages is in points."""
    text = number(abs(value), measurement)
    sign = "" if float(text.removesuffix("%")) == 0 else "-" if value < 0 else sign
    return sign + text.replace("%", " pt")


def span(interval: Sequence[float], measurement: Mapping[str, Any], *, gap: bool = False) -> str:
    """An interval, or nothing where its ends read alike."""
    low, high = ((difference if gap else number)(end, measurement) for end in interval)
    return "" if low == high else f"{low.removesuffix(' pt').removesuffix('%')} to {high}"


def aim(measurement: Mapping[str, Any]) -> str:
    """A metric's direction and reference value, in a few words."""
    direction, reference = measurement["direction"], measurement["reference"]
    better = f"{direction.capitalize()} is better"
    if reference is None:
        return "Should match retraining" if direction == "match" else better
    value = f"{measurement['reference_name']}: {number(reference, measurement)}"
    return f"Should match {value}" if direction == "match" else f"{better}; {value}"


def roles(evaluation: Mapping[str, Any]) -> list[str]:
    """The models that have a figure to show."""
    return [role for role in ROLES if any(each[role] for each in evaluation["measurements"])]


def scores(metrics: Mapping[str, Any]) -> list[tuple[str, list[str]]]:
    """A service's scores before and after, with their change. Those of one class come last."""
    rows = []
    for name in sorted(metrics, key=lambda name: ("/" in name, name.split("/"))):
        if isinstance(score := metrics[name], Mapping) and score.keys() == {"before", "after"}:
            before, after = score["before"], score["after"]
            cells = ["unknown" if value is None else f"{value:.3f}" for value in (before, after)]
            change = "unknown" if None in (before, after) else f"{after - before:+.3f}"
            rows.append((name, [*cells, change]))
    return rows


def moment(time: str) -> str:
    return datetime.fromisoformat(time).astimezone(UTC).strftime("%Y-%m-%d %H:%M UTC")


def headline_metrics(evaluation: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    """The few measurements that are shown first."""
    metric = evaluation["metric"]["name"]
    names = [f"{part}_{metric}" for part in ("forget", "retain", "test", "kept_classes")]
    names += ["mia_auc", "ulira_auc", f"gme_top_{metric}", f"relearn_{metric}", "uis"]
    names += evaluation["added"]
    computed = {each["name"]: each for each in evaluation["measurements"] if not each["missing"]}
    return [computed[name] for name in names if name in computed]
