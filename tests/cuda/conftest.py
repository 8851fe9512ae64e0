"""The tests of this folder need a GPU. Each file is one part of `make gpu`."""

import pytest

from tests.support.samples import TINY_TEXT, TINY_VIT, tiny_model


@pytest.fixture
def runs(runs, tmp_path):
    # Heads wide enough for the fused attention kernels that real models get.
    model = tiny_model(tmp_path / "wider", TINY_VIT, TINY_TEXT | {"width": 32, "context_length": 77})
    runs.options |= {"device": "cuda", "model": model}
    return runs
