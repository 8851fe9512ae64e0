"""The model card: how to load an export, and the settings and scores of the run behind it."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import yaml

from clipmill.config.train_config import DEFINING_OPTIONS, TrainConfig
from clipmill.export.export_format import ExportFormat
from clipmill.options.base import RawOptions

_ALWAYS_SHOWN = ("recipe", "model", "global_batch_size", "lr", "wd", "warmup", "lr_scheduler", "precision", "seed")
_MATRYOSHKA = (
    "The model was also trained on the leading {dims} dimensions of its embeddings. For a smaller index, keep that "
    "many (`embeddings[:, :D]`) and normalize them again. A score whose name ends in `_dimD` is for D dimensions."
)


@dataclass(frozen=True)
class Provenance:
    name: str
    options: RawOptions = field(default_factory=dict)
    facts: RawOptions = field(default_factory=dict)  # steps, samples, and how the weights were chosen
    scores: Mapping[str, float] = field(default_factory=dict)
    about_scores: str = ""
    base_models: Sequence[str] = ()


def model_card(provenance: Provenance, export_format: ExportFormat) -> str:
    front = {
        "library_name": export_format.library,
        "pipeline_tag": export_format.pipeline,
        "tags": [*export_format.tags],
    }
    if bases := provenance.base_models:
        front["base_model"] = bases[0] if len(bases) == 1 else [*bases]
    defaults = TrainConfig().model_dump(mode="json")
    settings = {
        name: _without_places(value)
        for name, value in provenance.options.items()
        if name in _ALWAYS_SHOWN
        or name not in defaults  # an imported recipe's own
        or (name in (*DEFINING_OPTIONS, "description") and value != defaults[name])
    }
    title = re.sub(r"[^\w .,+-]+", " ", os.path.basename(provenance.name)).strip() or "Model"
    parts = [f"---\n{_yaml(front)}---", f"# {title}", "Exported by clipmill.", f"```python\n{export_format.usage}\n```"]
    if dims := provenance.options.get("matryoshka_dims"):
        parts += ["## Matryoshka embeddings", _MATRYOSHKA.format(dims=", ".join(map(str, dims)))]
    if provenance.scores:
        parts += ["## Scores", provenance.about_scores, _fenced(provenance.scores)]
    if settings:
        parts += ["## Training", _fenced(provenance.facts), "## Settings", _fenced(settings)]
    return "\n\n".join(parts) + "\n"


def _without_places(value: object) -> object:
    """A card is for handing on, and an address may hold a user's name or a signature."""
    if isinstance(value, dict):
        return {key: _without_places(each) for key, each in value.items()}
    if isinstance(value, list):
        return list(map(_without_places, value))
    if not isinstance(value, str) or not re.search(r"(^|[: ])/", value):
        return value
    names = (
        re.findall(r"[^/\s'\"]+", part.partition("?")[0].rpartition("/")[2] or part)
        for part in value.rstrip("/").split("::")
    )
    return "::".join(f".../{name[0] if name else ''}" for name in names)


def _yaml(values: RawOptions) -> str:
    return yaml.safe_dump(dict(values), sort_keys=False, allow_unicode=True, width=1000)


def _fenced(values: RawOptions) -> str:
    """Users' text stays text, even with backticks in it."""
    text = _yaml(values)
    fence = "`" * max(3, 1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence}yaml\n{text}{fence}"
