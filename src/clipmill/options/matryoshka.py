"""The option that trains and evaluates shorter embeddings too."""

from collections.abc import Sequence
from typing import Annotated

from pydantic import AfterValidator

from clipmill.errors import InputError
from clipmill.options.base import Options, option
from clipmill.options.values import ONE_OR_MORE, PositiveCount

_ASCENDING = AfterValidator(lambda dims: tuple(sorted(set(dims))))


class MatryoshkaOptions(Options):
    matryoshka_dims: Annotated[tuple[PositiveCount, ...], ONE_OR_MORE, _ASCENDING] = option(
        (),
        "Also train and evaluate the leading D dimensions of the embeddings, such as 64 128 256. The loss is the mean "
        "over these widths and the full one. `eval` takes those of the run by default",
    )


def matryoshka_dims_of(config: Options) -> tuple[int, ...]:
    return config.matryoshka_dims if isinstance(config, MatryoshkaOptions) else ()


def require_within(dims: Sequence[int], width: int) -> None:
    if max(dims, default=0) > width:
        raise InputError(f"--matryoshka-dims {max(dims)} is more than the {width} dimensions of this model. Lower it.")
