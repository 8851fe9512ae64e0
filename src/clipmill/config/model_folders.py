"""What `--model` means when it is a path: a run, one of its checkpoints, or a folder in either library's format."""

from importlib.util import find_spec
from pathlib import Path

from clipmill.config.course import options_of_run
from clipmill.errors import InputError
from clipmill.options.base import Defaults, validated
from clipmill.options.common import CommonOptions
from clipmill.options.import_paths import is_import_path
from clipmill.options.model import ModelOptions
from clipmill.options.paths import absolute
from clipmill.storage.urls import Place, is_url, place_of

_SCHEMES = {"open_clip_config.json": "local-dir", "config.json": "hf", "modules.json": "hf"}
_OF_ONE_RUN = {"pretrained", "pretrained_image", "force_patch_dropout"}


def model_in_folder(config: CommonOptions) -> Defaults:
    """The options that spell such a model out. Without `--model`, a folder in `--pretrained` stands for it."""
    if config.vision_model:
        return {}
    if "model" in config.model_fields_set:
        return _model_at(config.model, config)
    folder, bare = config.pretrained, config.model_copy(update={"pretrained": None})
    if folder and place_of(absolute(folder)).is_dir() and (changes := _model_at(folder, bare)):
        return {"pretrained": None} | changes
    return {}


def _model_at(name: str, config: CommonOptions) -> Defaults:
    if (":" in name and not is_url(name)) or _is_open_clip_name(name):
        return {}
    path = place_of(absolute(name))
    for marker, scheme in _SCHEMES.items():
        if isinstance(path, Path) and (path / marker).is_file():
            return {"model": f"{scheme}:{path}"}
    run = path.parent.parent if path.parent.name == "checkpoints" else path
    if not (run / "config.yaml").is_file():
        return {}
    if config.pretrained:
        raise InputError(f"--model {name} is a run, and has its own weights. Remove --pretrained.")
    return _model_of_run(run, path, config) | {"pretrained": str(path)}


def _model_of_run(run: Place, checkpoint: Place, config: CommonOptions) -> Defaults:
    written = options_of_run(run, checkpoint)
    values = {name: written[name] for name in (*ModelOptions.model_fields, "siglip") if name in written}
    stored = validated(CommonOptions, values, dict.fromkeys(values, str(run / "config.yaml")))
    inherited = values.keys() - _OF_ONE_RUN - config.model_fields_set | {"model"}
    if not stored.siglip:  # it matters here only for the logit bias that it adds
        inherited.discard("siglip")
    if is_import_path(stored.tokenizer or ""):  # only the user may name code
        inherited.discard("tokenizer")
    return {name: getattr(stored, name) for name in inherited}


def _is_open_clip_name(name: str) -> bool:
    """Such a name wins over a folder. This does not import open_clip, and with it torch."""
    library = find_spec("open_clip")
    configs = Path(library.origin).with_name("model_configs") if library and library.origin else None
    return configs is not None and (configs / f"{name.replace('/', '-')}.json").is_file()
