from dataclasses import dataclass

from clipmill.config.arguments import Names, PathName, public_function
from clipmill.config.layers import merge_layers
from clipmill.config.model_choice import Model, choose_model
from clipmill.errors import InputError, did_you_mean
from clipmill.options.model import ModelOptions
from clipmill.options.paths import absolute
from clipmill.options.values import Share
from clipmill.registry import MODEL_KINDS
from clipmill.storage.urls import Place, place_of

FORMATS = ("open_clip", "transformers", "sentence-transformers", "onnx", *MODEL_KINDS)
EXPORT_OPTIONS = (
    *(name for name in ModelOptions.model_fields if name.startswith(("force_", "image_", "keep_"))),
    *("use_naflex", "naflex_seq_lens", "naflex_patch_sizes", "pretrained", "cache_dir"),
)


@dataclass(frozen=True)
class ExportResult:
    """An export that has been loaded again and checked."""

    folder: Place
    format: str
    largest_difference: float  # between its embeddings and those of the model
    step: int | None  # None for a model that is not a run's


@public_function(EXPORT_OPTIONS)
def export(
    model: Model,
    output_dir: PathName,
    *,
    format: str,
    alpha: Share | None = None,
    best: bool = False,
    ema: bool = False,
    overwrite: bool = False,
    allow_import: Names = (),
    **options: object,
) -> ExportResult:
    """Write a model as a folder that another library loads, and check that it gives the same embeddings there.

    Args:
        model: A run folder, a checkpoint, anything that `train` takes as `model`, or what `load` returned.
        output_dir: The folder to write, on disk or in a bucket.
        format: The library that will load it, such as "open_clip", "transformers", "sentence-transformers" or "onnx".
        alpha: Export a WiSE-FT interpolation between the run's starting weights (0) and its trained weights (1).
        best: Export the checkpoint that `best_metric` kept, not the run's newest.
        ema: Export the EMA weights, which a run keeps with `ema_decay`.
        overwrite: Replace the files of an earlier export.
        allow_import: The import paths that a stored model may import.
        **options: The other flags of `clipmill export`, such as `pretrained` and `force_image_size`.
    """
    if (format := our_spelling(format)) not in FORMATS:
        raise InputError(f"--format {format} is unknown.{did_you_mean(format, FORMATS)} Give {' or '.join(FORMATS)}.")
    choice = choose_model(model, ema, allow_import, takes_alpha=alpha is None)
    config, folder = merge_layers(("", options | {"model": choice.name})), place_of(absolute(str(output_dir)))

    from clipmill.run.export_model import export_model

    difference, step = export_model(
        config,
        format,
        folder,
        alpha=choice.alpha if alpha is None else alpha,
        ema=choice.ema,
        overwrite=overwrite,
        best=best,
        allowed=choice.allow_import,
    )
    return ExportResult(folder, format, difference, step)


def our_spelling(format: str) -> str:
    return next((name for name in FORMATS if name.replace("_", "-") == format.replace("_", "-")), format)
