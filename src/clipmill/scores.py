"""What the name of an evaluation metric says about its values."""

import math
from collections.abc import Iterable

PREFIX = "eval/"
AVERAGED = "ema_"  # before the name of a metric of the averaged weights


def at_width(name: str, width: int) -> str:
    """The name of a metric of the embeddings' leading dimensions."""
    return f"{name}_dim{width}"


def is_loss(name: str) -> bool:
    return "loss" in name


def is_fraction(name: str) -> bool:
    return not is_loss(name) and "cider" not in name


def format_score(name: str, score: float) -> str:
    """What should be a fraction and cannot be one passes through as it is."""
    return f"{score:.1%}" if is_fraction(name) and 0 <= score <= 1 else f"{score:.4g}"


def best_of(name: str, scores: Iterable[tuple[int, float | None]]) -> tuple[int, float] | None:
    """Of (step, score) pairs, the first with the lowest loss, or else the highest score."""
    finite = [(step, score) for step, score in scores if score is not None and math.isfinite(score)]
    return (min if is_loss(name) else max)(finite, key=lambda pair: pair[1], default=None)
