"""Finding and reading the files of a model in transformers' format, with short errors."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from os.path import expanduser
from pathlib import Path
from types import ModuleType

from safetensors import SafetensorError

from clipmill.contracts import Json
from clipmill.errors import InputError, first_line, missing_transformers
from clipmill.options.model import ModelOptions
from clipmill.terminal import log

SIGLIPS = ("siglip", "siglip2")
_VOLATILE = ("_name_or_path", "_commit_hash", "transformers_version", "torch_dtype", "dtype", "architectures")


@contextmanager
def transformers_errors(name: str) -> Iterator[ModuleType]:
    """Yields the library. Shortens its errors, and hushes its reports on loading, which we check ourselves."""
    try:
        import transformers
    except ImportError:
        raise missing_transformers(name) from None
    logging = transformers.utils.logging
    level, had_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield transformers
    except SafetensorError as error:
        cure = "Download them again; in a clone, run `git lfs pull`"
        raise InputError(f"The weights of {name} are truncated or damaged: {first_line(error)}. {cure}.") from None
    except (ImportError, OSError, RuntimeError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(f"Cannot create the model {name}: {first_line(error)}") from None
    finally:
        logging.set_verbosity(level)
        if had_bars:
            logging.enable_progress_bar()


def tower_config(place: str, part: str, cache_dir: str | None) -> Json:
    whole = config_of(place, cache_dir)
    config = whole.get(part, whole)
    # ViT-MAE would hide most patches, in evaluation too.
    return config | {"mask_ratio": 0.0} if config.get("model_type") == "vit_mae" else config


def image_place(options: ModelOptions, cache_dir: str | None) -> str:
    name = options.vision_model or options.model
    return _inside_sentence_transformers(expanduser(name.removeprefix("hf:")), cache_dir)


def tower_places(options: ModelOptions, cache_dir: str | None) -> tuple[str, str]:
    """Where the image tower's files are, and the text tower's."""
    names = [options.vision_model, options.text_model] if options.vision_model else [options.model] * 2
    vision, text = (
        _inside_sentence_transformers(expanduser(str(name).removeprefix("hf:")), cache_dir) for name in names
    )
    return vision, text


def _inside_sentence_transformers(name: str, cache_dir: str | None) -> str:
    """Its CLIP models may keep transformers' files in a subfolder."""
    with transformers_errors(name):
        from huggingface_hub import snapshot_download
        from transformers.utils import cached_file

        if name.startswith(("/", ".", "~")) and not Path(name).is_dir():
            raise InputError(f"There is no model folder at {name}.")
        listed = cached_file(name, "modules.json", cache_dir=cache_dir, _raise_exceptions_for_missing_entries=False)
        first, *others = json.loads(Path(listed).read_text()) if listed else [{"path": ""}]
        if extra := [
            kind for module in others if (kind := module["type"].split(".")[-1]) not in ("Pooling", "Normalize")
        ]:
            log.warning(f"{name} also has a {extra[0]} module of sentence-transformers, which is left out.")
        if not first["path"] or Path(name).is_dir():
            return str(Path(name, first["path"])) if first["path"] else name
        return f"{snapshot_download(name, allow_patterns=first['path'] + '/*', cache_dir=cache_dir)}/{first['path']}"


def config_of(place: str, cache_dir: str | None) -> Json:
    """As the file has it: the library's defaults change between its releases, and would make a run look changed."""

    def lasting(config: Json) -> Json:
        return {k: lasting(v) if isinstance(v, dict) else v for k, v in config.items() if k not in _VOLATILE}

    with transformers_errors(place) as transformers:
        config = lasting(transformers.PretrainedConfig.get_config_dict(place, cache_dir=cache_dir)[0])
    if not config:
        raise InputError(f"{place} has no config.json, so it is not in transformers' format. Try local-dir:{place}.")
    if (kind := config.get("model_type")) in ("clip", *SIGLIPS):
        for part in ("vision", "text"):
            config[f"{part}_config"] = {"model_type": f"{kind}_{part}_model"} | config.get(f"{part}_config", {})
    return config


def lacks_weights(place: str) -> bool:
    return Path(place).is_dir() and not any(path.suffix in (".safetensors", ".bin") for path in Path(place).iterdir())
