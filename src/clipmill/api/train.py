import os
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

from clipmill.config.arguments import PathName, path_text
from clipmill.config.layers import merge_layers, refuse_unknown
from clipmill.config.model_choice import Loaded, choose_model
from clipmill.config.train_config import TrainConfig
from clipmill.errors import InputError
from clipmill.options.base import RawOptions
from clipmill.options.values import as_sequence
from clipmill.options.yaml_files import read_options
from clipmill.storage.urls import Place
from clipmill.terminal import show_logs

if TYPE_CHECKING:
    from clipmill.hooks.callback import Callback
    from clipmill.run.result import RunResult

_DATA_OPTIONS = ("train_data", "val_data", "zeroshot_data")


def train(
    config: TrainConfig | RawOptions | PathName | None = None,
    *,
    callback: "Callback | None" = None,
    on_save: Callable[[Place], object] | None = None,
    **options: object,
) -> "RunResult":
    """Train a model, or resume the run that has these options. Under torchrun, call this in every process.

    Args:
        config: The path of a YAML file of options, a mapping of options, or a `TrainConfig`.
        callback: Called on every rank with a `TrainEvent` after each step and each evaluation. If it returns True on
            any rank, the run saves a checkpoint and stops. Reading each step's loss makes the host wait for the GPU.
        on_save: Called with each checkpoint once it is complete, on the first rank and in the thread that saves.
        **options: The flags of `clipmill train`, with underscores. They override `config`. `train_data`, `val_data`
            and `zeroshot_data` also take a DataFrame, a Hugging Face Dataset or an indexable dataset, and `model`
            takes what `load` returned.

    Raises:
        InputError: For wrong options or data. Other failures that have a cure raise `ClipmillError`.
    """
    show_logs()
    for name, value in options.items():
        if name not in TrainConfig.model_fields and any(map(callable, as_sequence(value))):
            refuse_unknown([name], ["callback", "on_save"], {})
    for name, function in {"callback": callback, "on_save": on_save}.items():
        if function is not None and not callable(function):
            raise InputError(f"{name} must be a function, not a value of type {type(function).__name__}.")
    config = config_from(config, options)

    from clipmill.run import trainer

    return trainer.train(config, on_save=on_save, callback=callback)


def config_from(config: TrainConfig | RawOptions | PathName | None, options: RawOptions) -> TrainConfig:
    if isinstance(config, TrainConfig) and not options:
        return config
    return merge_layers(_layer_of(config), ("", plain_options(options)))


def plain_options(options: RawOptions) -> dict[str, object]:
    """With paths in place of datasets in memory and of a loaded model."""
    from clipmill.sources.snapshots import with_snapshots

    plain = dict(options)
    if isinstance(model := plain.get("model"), Loaded):
        if (choice := choose_model(model)).ema:
            raise InputError("This model was loaded with ema. Write it out with clipmill.export, and give that folder.")
        plain["model"] = choice.name
    plain |= {name: with_snapshots(plain[name]) for name in _DATA_OPTIONS if name in plain}
    if isinstance(phases := plain.get("phases"), list | tuple):
        plain["phases"] = [plain_options(phase) if isinstance(phase, Mapping) else phase for phase in phases]
    return plain


def _layer_of(config: TrainConfig | RawOptions | PathName | None) -> tuple[str, RawOptions]:
    if isinstance(config, TrainConfig):
        return "", config.model_dump(exclude_unset=True)
    if config is None or isinstance(config, Mapping):
        return "", plain_options(config or {})
    if not isinstance(config, str | os.PathLike):
        raise InputError(f"config is of type {type(config).__name__}. Give a YAML file, a mapping or a TrainConfig.")
    return path_text(config), read_options(os.path.expanduser(path_text(config)))
