"""The options of captioners and of CoCa, and the defaults that go with them."""

from typing import Any

from clipmill.errors import InputError
from clipmill.options.base import Options, changed_among, flag_of, option, parameters
from clipmill.options.values import Amount, Count, ImportPath, Location, Parameters, PositiveCount, ProperShare

# Ends the `--model` of a captioner whose encoder comes from elsewhere, so that it only names the run.
DECODER_LABEL = "+decoder"
EXPORTED_WEIGHTS = "captioner.safetensors"
_ENCODER_LR, _DECODER_LR = 1e-4, 1e-3


class CaptionOptions(Options):
    """Captioners (--recipe caption; also see --tokenizer and --vision-model)"""

    encoder: ImportPath | None = option(None, "an import path (default: the image tower of --model or --vision-model)")
    encoder_args: Parameters = parameters("its parameters")
    decoder: str = option("transformer", "transformer, lstm or an import path")
    decoder_args: Parameters = parameters("its parameters; the transformer's are width, layers, heads and dropout")
    tokenizer_args: Parameters = parameters("those of --tokenizer; words takes min_frequency, max_words and lowercase")
    vocabulary_samples: PositiveCount = option(1_000_000, "build the vocabulary from at most this many samples")
    word_vectors: Location | None = option(None, "start the embeddings from a text file of GloVe or word2vec")
    label_smoothing: ProperShare = option(0.1, "the share of each target that is spread over the vocabulary")
    encoder_lr: Amount | None = option(None, "the encoder's peak rate (default: --lr, or without that 1e-4)")
    decoder_lr: Amount | None = option(None, "the decoder's (default: --lr, or without that 1e-3)")


class SearchOptions(Options):
    """Writing captions"""

    beam_size: int = option(1, "captions that are kept at each step; 1 is greedy search", ge=1, le=256)
    min_length: Count = option(1, "the fewest tokens in a caption")
    max_length: PositiveCount | None = option(None, "the most (default: what the model's context holds)")
    length_penalty: float = option(1.0, "rank by log-probability over length to this power", ge=0, le=10)


class CocaOptions(Options):
    """CoCa models"""

    coca_caption_loss_weight: Amount = option(2.0, "the weight of the caption loss")
    coca_contrastive_loss_weight: Amount = option(1.0, "that of the contrastive loss")
    caption_z_loss_weight: Amount = option(0.0, "that of the mean squared log-sum-exp of the logits")
    text_attention_mask: bool = option(True, "tell padding by a caption's length, not by the token")
    caption_loss_chunk_size: PositiveCount | None = option(
        None, "tokens whose logits are held at once, for captioners too (default: 32 million logits)"
    )


COCA_ONLY = tuple(name for name in CocaOptions.model_fields if name != "caption_loss_chunk_size")
CAPTION_ONLY = (*CaptionOptions.model_fields, *SearchOptions.model_fields)
_NOT_FOR_CAPTIONERS = (
    *("text_model", "projection_dim", "siglip", "distill_model", "distill_pretrained"),
    *("lock_text", "lock_text_unlocked_layers", "lock_text_freeze_layer_norm", "text_layer_decay", "text_lr"),
    *("image_lr", "zeroshot_data", "template", "imagenet_val", "imagenet_v2", *COCA_ONLY),
)
_INSTEAD = {"image_lr": "Use --encoder-lr.", "text_lr": "Use --decoder-lr.", "zeroshot_data": "Use --val-data."}


def caption_defaults(config: Any) -> dict[str, Any]:
    """Refuses what a captioner cannot use."""
    for name in changed_among(config, _NOT_FOR_CAPTIONERS):
        if name != "siglip" or config.siglip:
            cure = _INSTEAD.get(name, "Remove it.")
            raise InputError(f"{flag_of(name)} does not apply to --recipe caption. {cure}")
    if config.encoder and config.vision_model:
        raise InputError("Give --encoder or --vision-model, not both.")
    if config.encoder_args and not config.encoder:
        raise InputError("--encoder-args has no effect without --encoder. Add that, or remove it.")
    if config.export not in ("none", "native"):
        raise InputError(f"--export {config.export}: that library cannot load a captioner. Pass --export native.")
    defaults: dict[str, Any] = {"wd": 0.05, "lr_scheduler": "inverse-sqrt", "warmup_ratio": 0.05}
    defaults |= {"lock_image_freeze_bn_stats": config.lock_image}
    if "lr" not in config.model_fields_set:
        defaults |= {"lr": config.decoder_lr or _DECODER_LR, "encoder_lr": _ENCODER_LR}
    elif not config.lr and (config.encoder_lr or config.decoder_lr):
        raise InputError("--encoder-lr and --decoder-lr follow the schedule of --lr, which must then be above 0.")
    return defaults


def refuse_caption_options(config: Options) -> None:
    for name in changed_among(config, CAPTION_ONLY):
        raise InputError(f"{flag_of(name)} belongs to --recipe caption. Add that, or remove it.")


def refuse_coca_options(config: Options) -> None:
    for name in changed_among(config, tuple(CocaOptions.model_fields)):
        raise InputError(f"{flag_of(name)} belongs to CoCa models under --recipe contrastive. Remove it.")
