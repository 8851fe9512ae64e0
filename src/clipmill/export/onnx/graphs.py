"""Tracing a tower to an ONNX graph with one input, of any batch size."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import Tensor, nn

from clipmill.errors import InputError, first_line
from clipmill.towers.tower import ClipModel, Side

_INPUTS = {"image": "pixel_values", "text": "input_ids"}


class _Tower(nn.Module):
    def __init__(self, model: ClipModel, side: Side) -> None:
        super().__init__()
        self.model, self.side = model, side

    def forward(self, inputs: Tensor) -> Tensor:
        encode = self.model.encode_image if self.side == "image" else self.model.encode_text
        return encode(inputs, normalize=True)


def write_graph(model: ClipModel, side: Side, example: Tensor, folder: Path) -> None:
    """Weights that are too large for one ONNX file go to `<side>.onnx.data`, beside it."""
    try:
        with _quiet():
            program = torch.onnx.export(
                _Tower(model, side).eval(),
                (example,),
                input_names=[_INPUTS[side]],
                output_names=[f"{side}_embeds"],
                dynamic_shapes=({0: "batch"},),
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        raise InputError(
            f"ONNX cannot express this model's {side} tower: {first_line(error.__cause__ or error)}. "
            "Export in another --format."
        ) from None
    assert program is not None
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with this machine's paths
    with _quiet():
        program.save(folder / f"{side}.onnx")


@contextmanager
def _quiet() -> Iterator[None]:
    """The exporter warns of its own internals. We check its result ourselves."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)
