"""Flags of open_clip's and DataComp's trainers that are not options here: the needless ones and the missing ones."""

from clipmill.errors import InputError
from clipmill.options.base import RawOptions, flag_of
from clipmill.terminal import log

ALIASES = {
    "logs": "output_dir",
    "max_seq_length": "force_context_length",
    "max_eval_samples": "val_num_samples",
    "visual_layer_decay": "image_layer_decay",
    "exp_name": "name",
    "data_dir": "train_data",
    "method_type": "recipe",
    "train_image_root": "data_root",
    "data_weights": "train_data_upsampling_factors",
}
RECIPE_ALIASES = {"region_clip": "regionclip"}  # values of --method-type

_SYNTHETIC = "python:clipmill.sources.synthetic:SyntheticPairs"
_TILED = "the loss always covers the global batch, in tiles, with exact gradients"
_WORKERS = "workers always last for the whole run"
_BLOCKS = "the towers are compiled block by block, and adapt to their input shapes"

# Accepted with a note, because the behaviour that they ask for is built in.
NEEDLESS_SWITCHES = {
    "local_loss": _TILED,
    "gather_with_grad": _TILED,
    "dataset_resampled": "every pass is a fresh shuffle of all samples, on any number of shards",
    "use_cached_shards": "shards are read in place",
    "save_most_recent": "checkpoints/epoch_latest.pt is always kept",
    "fused_caption_loss": "the caption loss always runs in chunks, on real tokens only",
    "persistent_workers": _WORKERS,
    "no_persistent_workers": _WORKERS,
    "torchcompile_dynamic": _BLOCKS,
    "no_torchcompile_dynamic": _BLOCKS,
}
NEEDLESS_VALUES = {
    "loss_dist_impl": _TILED,
    "siglip_chunk_size": _TILED,
    "torchcompile_strategy": _BLOCKS,
    "log_metric_every_n_steps": "--log-every-n-steps sets the interval for every destination",
    "train_loss_ema_samples": "the logged loss is that of the step's global batch, unsmoothed",
    "caption_loss_compute_dtype": "losses are always computed in float32",
    "dataset_type": "the kind of data is detected",
    "dist_url": "the address comes from torchrun or SLURM",
    "fsdp_checkpoint": "checkpoints are sharded, and epoch_latest.pt has the whole weights",
    "val_retrieval_chunk_size": "retrieval is always scored exactly, in blocks of bounded memory",
    "val_retrieval_precision": "retrieval is always scored in float32",
    "remote_sync_protocol": "the address says which service it is",
}
# Of these flags, only the listed values are needless.
_ONLY = {
    "dataset_type": ("auto", "webdataset", "csv", "synthetic"),
    "dist_url": ("env://",),
    "caption_loss_compute_dtype": ("float32",),
}

# Features that are missing, by the start of their flags' names.
_MISSING = {
    "a group of its own for the text pooler": ("text_pooler_own_group",),
    "MaMMUT models": ("torchcompile_pass_break",),
    "GenLIP models": ("naflex_max_text_tokens",),
    "audio models": ("audio_", "pretrained_audio", "naflex_pad_multiple"),
    "batches by caption length": ("length_bucketing", "bucket_", "text_pad_multiple"),
    "8-bit linear layers": ("use_bnb_linear",),
    "copies of the source tree": ("copy_codebase",),
    "Horovod and TorchScript": ("horovod", "torchscript", "trace"),
}


def with_synthetic_data(layer: RawOptions) -> RawOptions:
    if layer.get("dataset_type") != "synthetic":
        return layer
    if layer.get("train_data"):
        log.info("note: --train-data has no effect with --dataset-type synthetic.")
    return {name: value for name, value in layer.items() if name != "dataset_type"} | {"train_data": _SYNTHETIC}


def note_for_needless(name: str, value: object) -> str | None:
    """The note for a needless flag, or None if `name` is not one."""
    if name in _ONLY and value not in _ONLY[name]:
        raise InputError(f"{flag_of(name)} {value} is not supported; only {' or '.join(_ONLY[name])} is.")
    reason = NEEDLESS_SWITCHES.get(name) or NEEDLESS_VALUES.get(name)
    return reason and f"{flag_of(name)} is not needed: {reason}."


def refuse_if_missing(name: str) -> None:
    for feature, prefixes in _MISSING.items():
        if name.startswith(prefixes):
            raise InputError(f"{flag_of(name)} is open_clip's, but clipmill lacks {feature}. Remove it to continue.")
