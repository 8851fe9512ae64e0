"""The options of captioners, their defaults, and what `--model` and `--pretrained` mean for one."""

import os
from pathlib import Path
from typing import Self

from clipmill.config.course import options_of_run
from clipmill.errors import InputError
from clipmill.options.base import Defaults, Options, option, parameters, refuse_changed, require_together, validated
from clipmill.options.common import CommonOptions
from clipmill.options.model import ModelOptions
from clipmill.options.values import (
    Amount,
    Count,
    FilePath,
    ImportPath,
    NameOrImportPath,
    Parameters,
    PositiveCount,
    ProperShare,
)
from clipmill.recipes.shared.options import TokenLossOptions

# Ends the `--model` of a captioner whose encoder comes from elsewhere, so that it only names the run.
DECODER_LABEL = "+decoder"
EXPORTED_WEIGHTS = "captioner.safetensors"
_ENCODER_LR, _DECODER_LR = 1e-4, 1e-3
# In a run that was taken over from open_clip, the first is ours and the second is older.
_LATEST = ("checkpoints/step_latest.pt", "checkpoints/epoch_latest.pt")
# A run's `tokenizer` may be an import path, which only the user may name.
_NOT_INHERITED = {"tokenizer", "pretrained", "pretrained_image"}
_NOT_APPLICABLE = (
    *("text_model", "projection_dim", "template", "imagenet_val", "imagenet_v2"),
    *("lock_text", "lock_text_unlocked_layers", "lock_text_freeze_layer_norm", "text_layer_decay"),
)
_INSTEAD = {"image_lr": "--encoder-lr", "text_lr": "--decoder-lr", "zeroshot_data": "--val-data"}


class SearchOptions(Options):
    beam_size: int = option(1, "Beam size for generating captions. 1 is greedy search", defines_run=False, ge=1, le=256)
    min_length: Count = option(1, "Minimum number of tokens in a generated caption", defines_run=False)
    max_length: PositiveCount | None = option(
        None,
        "Maximum number of tokens in a generated caption (default: what fits in the model's context)",
        defines_run=False,
    )
    length_penalty: float = option(
        1.0,
        "Beam search ranks captions by their log-probability divided by their length to this power",
        defines_run=False,
        ge=0,
        le=10,
    )


class CaptionOptions(SearchOptions, TokenLossOptions, CommonOptions):
    """an image encoder and a text decoder learn to write captions"""

    encoder: ImportPath | None = option(
        None, "Import path of an image encoder of your own (default: the model's image tower)"
    )
    encoder_args: Parameters = parameters("Keyword arguments of an imported --encoder")
    decoder: NameOrImportPath = option("transformer", "The text decoder: transformer, lstm or an import path")
    decoder_args: Parameters = parameters(
        "Keyword arguments of --decoder. The transformer takes width, layers, heads and dropout"
    )
    tokenizer_args: Parameters = parameters(
        "Keyword arguments of --tokenizer. `words` takes min_frequency, max_words and lowercase"
    )
    vocabulary_samples: PositiveCount = option(1_000_000, "Build the vocabulary from at most this many samples")
    word_vectors: FilePath | None = option(
        None,
        "Start the word embeddings from an uncompressed GloVe, word2vec or fastText text file, whose width they take. "
        "A missing word gets the vector of one that differs only in case, or a random one",
    )
    label_smoothing: ProperShare = option(0.1, "Label smoothing of the cross-entropy loss")
    encoder_lr: Amount | None = option(None, "Peak learning rate of the encoder (default: --lr if given, else 1e-4)")
    decoder_lr: Amount | None = option(None, "Peak learning rate of the decoder (default: --lr if given, else 1e-3)")

    @classmethod
    def model_changes(cls, config: Self) -> Defaults:
        """A captioner may start from a run, or do without `--model`."""
        changes: Defaults = {}
        if (run := Path(config.model).expanduser()).joinpath("config.yaml").is_file():
            changes = _model_of_run(run, config)
        elif "model" not in config.model_fields_set and (source := config.vision_model or config.encoder):
            changes["model"] = os.path.basename(source.rstrip("/")).rpartition(":")[2] + DECODER_LABEL
        for name in (EXPORTED_WEIGHTS, *reversed(_LATEST)):
            if config.pretrained and (file := Path(config.pretrained, name).expanduser()).is_file():
                changes["pretrained"] = str(file)
        return changes

    @classmethod
    def recipe_defaults(cls, config: Self) -> Defaults:
        refuse_changed(config, _NOT_APPLICABLE, "does not apply to --recipe caption. Remove it.")
        for name, instead in _INSTEAD.items():
            refuse_changed(config, [name], f"does not apply to --recipe caption. Use {instead}.")
        if config.siglip and not config.pretrained:  # a checkpoint of a sigmoid run brings it along
            raise InputError("--siglip does not apply to --recipe caption. Remove it.")
        if config.encoder and config.vision_model:
            raise InputError("Give --encoder or --vision-model, not both.")
        require_together(config, {"encoder_args": "encoder"})
        if config.export not in ("none", "native"):
            raise InputError(f"--export {config.export}: that library cannot load a captioner. Pass --export native.")
        defaults: Defaults = {"wd": 0.05, "lr_scheduler": "inverse-sqrt", "warmup_ratio": 0.05}
        defaults["lock_image_freeze_bn_stats"] = config.lock_image
        if "lr" not in config.model_fields_set:
            defaults |= {"lr": config.decoder_lr or _DECODER_LR, "encoder_lr": _ENCODER_LR}
        elif not config.lr and (config.encoder_lr or config.decoder_lr):
            raise InputError("--encoder-lr and --decoder-lr follow the schedule of --lr, which must then be above 0.")
        return defaults


def _model_of_run(run: Path, config: ModelOptions) -> Defaults:
    file = run / "config.yaml"
    values = {name: value for name, value in options_of_run(run).items() if name in ModelOptions.model_fields}
    stored = validated(ModelOptions, values, dict.fromkeys(values, str(file)))
    if not (latest := next((run / name for name in _LATEST if (run / name).is_file()), None)):
        raise InputError(f"{run} has no {_LATEST[-1]}. Give a run that has saved a checkpoint.")
    if config.pretrained:
        raise InputError(f"--model {run} is a run, and has its own weights. Remove --pretrained.")
    if stored.text_model:
        raise InputError(f"{run} joins two encoders. Export it with --format transformers, and give --model hf:EXPORT.")
    inherited = ModelOptions.model_fields.keys() - _NOT_INHERITED - config.model_fields_set | {"model"}
    return {name: getattr(stored, name) for name in inherited} | {"pretrained": str(latest)}
