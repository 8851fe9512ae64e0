"""What must hold of the samples that a run took, whatever happened to it."""

from collections import Counter

Steps = dict[int, list[tuple[int, int]]]  # each step's rows: a sample's label and the seed of its augmentation
LOSS_TOLERANCE = 1e-4  # relative. Other numbers of ranks round differently


class SoakFailure(Exception):
    pass


def require(condition: object, complaint: str) -> None:
    if not condition:
        raise SoakFailure(complaint)


def add_launch(history: Steps, consumed: Steps, saved_step: int) -> None:
    """A launch must begin right after the newest checkpoint, and do lost steps again with the same samples."""
    expected = list(range(saved_step + 1, saved_step + 1 + len(consumed)))
    require(sorted(consumed) == expected, f"after the checkpoint of step {saved_step} came steps {sorted(consumed)}")
    for step, rows in consumed.items():
        require(history.setdefault(step, rows) == rows, f"step {step} had other samples or seeds the second time")


def check_passes(history: Steps, last_step: int, samples: int) -> None:
    """Each pass holds every sample once, and the unfinished one none twice."""
    require(sorted(history) == list(range(1, last_step + 1)), f"not every step up to {last_step} was taken")
    labels = [label for step in sorted(history) for label, _ in history[step]]
    require(len(set(labels)) == min(samples, len(labels)), f"{len(set(labels))} of {samples} samples were seen")
    for first in range(0, len(labels), samples):
        [(_, most)] = Counter(labels[first : first + samples]).most_common(1)
        require(most == 1, f"pass {first // samples + 1} has one sample {most} times, and so lacks another")


def check_losses(losses: list[tuple[int, float]], unbroken: list[tuple[int, float]]) -> float:
    """Each step is logged once, with the unbroken run's loss. Returns the largest relative difference."""
    steps = [step for step, _ in losses]
    require(steps == [step for step, _ in unbroken], f"metrics.jsonl has the steps {steps}")
    worst, step = max(
        (abs(ours / theirs - 1), step) for (step, ours), (_, theirs) in zip(losses, unbroken, strict=True)
    )
    require(worst <= LOSS_TOLERANCE, f"the loss of step {step} differs from the unbroken run's by {worst:.1e}")
    return worst
