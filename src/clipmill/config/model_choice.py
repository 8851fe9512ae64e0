"""The model that a public function is given: a name, a path, or what `clipmill.load` returned."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol, runtime_checkable

from clipmill.config.arguments import PathName, path_text
from clipmill.errors import InputError


class ModelChoice(NamedTuple):
    name: str  # as `--model` takes it
    ema: bool = False
    alpha: float | None = None
    allow_import: Sequence[str] = ()


@runtime_checkable
class Loaded(Protocol):
    """A `LoadedModel`."""

    def origin(self) -> ModelChoice: ...


Model = PathName | Loaded


def choose_model(
    model: Model, ema: bool = False, allow_import: Sequence[str] = (), *, takes_alpha: bool = False
) -> ModelChoice:
    """A loaded model brings the arguments that it was loaded with."""
    if not isinstance(model, Loaded):
        return ModelChoice(path_text(model), ema, None, allow_import)
    origin = model.origin()
    if origin.alpha is not None and not takes_alpha:
        raise InputError("This model was loaded with alpha. Write it out with clipmill.export, and give that folder.")
    return ModelChoice(origin.name, ema or origin.ema, origin.alpha, (*origin.allow_import, *allow_import))
