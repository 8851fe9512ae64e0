"""NaFlex training's schedule: each step's sequence length, patch size and global batch size, from the options."""

from dataclasses import dataclass
from typing import NamedTuple

from clipmill.errors import InputError
from clipmill.options.base import Defaults, flag_of, refuse_changed, resolved
from clipmill.options.common import CommonOptions
from clipmill.options.model import ModelOptions
from clipmill.options.naflex import NaFlexOptions
from clipmill.schedules import BatchSizes, draw
from clipmill.terminal import log

USUAL_SEQ_LENS = (128, 256, 576, 784, 1024)
_LOSS_POWERS = {"none": 0.0, "linear": 1.0, "sqrt": 0.5}


class PatchShape(NamedTuple):
    """How images are cut up: into at most `seq_len` square patches."""

    seq_len: int
    patch_size: int | None = None  # None for the model's own


@dataclass(frozen=True)
class NaFlexSchedule:
    """It knows nothing of ranks, workers or accumulation."""

    seq_lens: tuple[int, ...]
    batch_sizes: BatchSizes  # one for each length
    patch_sizes: tuple[int | None, ...]
    patch_weights: tuple[float, ...]
    loss_power: float

    def shape(self, step: int) -> PatchShape:
        """Of a zero-based step."""
        patch_size = self.patch_sizes[draw(self.patch_weights, self.batch_sizes.seed, "patch", step)]
        return PatchShape(self.seq_lens[self.batch_sizes.choice(step)], patch_size)

    def loss_weight(self, step: int) -> float:
        return (self.batch_sizes(step) / self.batch_sizes.mean) ** self.loss_power

    def samples_in_tokens(self, tokens: int) -> int:
        """On average. As in open_clip, every image counts with the full sequence length."""
        sizes = self.batch_sizes
        of_a_step = BatchSizes(
            tuple(n * size for n, size in zip(self.seq_lens, sizes.sizes, strict=True)), sizes.weights
        )
        return max(1, round(tokens * sizes.mean / of_a_step.mean))

    def describe(self) -> str:
        sizes = self.batch_sizes
        steps = ", ".join(
            f"{size:,} x {length:,} in {weight / sum(sizes.weights):.0%}"
            for length, size, weight in zip(self.seq_lens, sizes.sizes, sizes.weights, strict=True)
        )
        patches = "" if None in self.patch_sizes else f"; patch size {' or '.join(map(str, self.patch_sizes))}"
        return f"images x patches: {steps} of the steps{patches}"


def training_seq_lens(options: ModelOptions) -> tuple[int, ...]:
    """Empty for images of a fixed size, and for a NaFlex model's own length until a run has looked that up."""
    return tuple(options.naflex_seq_lens or (USUAL_SEQ_LENS if options.use_naflex else ()))


def naflex_schedule(config: CommonOptions) -> NaFlexSchedule | None:
    """The longest length has the global batch size. Their product is the token budget, which the others fill."""
    if not (lengths := training_seq_lens(config)):
        return None
    least, divisor = resolved(config.global_batch_size), config.naflex_batch_divisor
    sizes = tuple(max(least, least * max(lengths) // length // divisor * divisor) for length in lengths)
    patch_sizes = tuple(config.naflex_patch_sizes or [None])
    return NaFlexSchedule(
        lengths,
        BatchSizes(sizes, tuple(config.naflex_seq_len_probs or [1.0] * len(lengths)), config.seed),
        patch_sizes,
        tuple(config.naflex_patch_size_probs or [1.0] * len(patch_sizes)),
        _LOSS_POWERS[config.naflex_loss_scale],
    )


def batch_sizes_of(config: CommonOptions) -> BatchSizes:
    schedule = naflex_schedule(config)
    return schedule.batch_sizes if schedule else BatchSizes.of(resolved(config.global_batch_size))


def resolve_naflex(config: CommonOptions) -> Defaults:
    """Checks the options, and returns those that follow from them."""
    if not (lengths := training_seq_lens(config)):
        names = ("naflex_patch_sizes", *NaFlexOptions.model_fields)
        refuse_changed(config, names, "has no effect without --use-naflex. Add that, or remove it.")
        return {}
    _check_weights(config.naflex_seq_len_probs, "naflex_seq_len_probs", len(lengths), "sequence length")
    patch_sizes = len(config.naflex_patch_sizes or [None])
    _check_weights(config.naflex_patch_size_probs, "naflex_patch_size_probs", patch_sizes, "patch size")
    if config.naflex_num_train_image_tokens and config.train_num_samples:
        raise InputError("Give --naflex-num-train-image-tokens or --train-num-samples, not both.")
    changes: Defaults = {}
    if tokens := config.naflex_max_tokens_per_batch:
        if tokens < max(lengths):
            raise InputError(
                f"--naflex-max-tokens-per-batch is less than one image of {max(lengths)} patches. Raise it."
            )
        changes["batch_size"] = tokens // max(lengths)
        if config.batch_size not in (None, changes["batch_size"]):
            log.info("note: --batch-size has no effect with --naflex-max-tokens-per-batch.")
    settings = config.aug_cfg
    if config.use_naflex and (settings.re_prob or (settings.color_jitter and not settings.color_jitter_prob)):
        changes["aug_cfg"] = settings.model_copy(update={"use_timm": True})  # open_clip's --use-naflex implies it
    return changes


def _check_weights(weights: tuple[float, ...] | None, name: str, count: int, what: str) -> None:
    if weights is not None and (len(weights) != count or not any(weights)):
        raise InputError(f"Give {flag_of(name)} {count} number(s), one for each {what}, and not all zero.")
