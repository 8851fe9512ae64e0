"""The code on the extension page runs as it stands, and the troubleshooting page quotes real messages."""

import re
import runpy
import shlex
from pathlib import Path

import pytest
import torch
from torch.nn.functional import multi_margin_loss

from tests.support.gradients import Reference

ROOT = Path(__file__).parents[2]


def code_block(containing):
    blocks = re.findall(r"^```\w+\n(.*?)^```", (ROOT / "docs/extending.md").read_text(), re.MULTILINE | re.DOTALL)
    [block] = [block for block in blocks if containing in block]
    return block


@pytest.fixture
def hinge(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "hinge.py").write_text(code_block("class Hinge("))
    return tmp_path / "hinge.py"


def dense_hinge(images, texts, margin):
    """torch's own, which divides by the number of all pairs and not by that of the negative ones."""
    size = len(images)
    return multi_margin_loss(images @ texts.T, torch.arange(size), margin=margin) * size / (size - 1)


@pytest.mark.parametrize("micro_batch", [12, 5])
def test_the_command_trains_with_the_custom_loss_and_its_flag(hinge, runs, cli, micro_batch):
    _, command, *flags = shlex.split(code_block("hinge.py:RECIPE"))
    cli(command, *flags, *runs.words(max_steps=2, batch_size=micro_batch)[1:])  # later flags win, and make it small
    reference = Reference(runs.options)
    loss = dense_hinge(*reference.outputs(0)[:2], margin=0.5)
    loss.backward()
    norm = torch.cat([each.grad.flatten() for each in reference.model.parameters() if each.grad is not None]).norm()
    assert runs.series()[1] == pytest.approx(loss.item(), rel=1e-5)
    assert runs.series(key="grad_norm")[1] == pytest.approx(norm.item(), rel=1e-3)


def test_the_ranks_parts_of_the_custom_loss_add_up(hinge):
    images, texts = torch.randn(2, 7, 4, generator=torch.Generator().manual_seed(0))
    objective = runpy.run_path(str(hinge))["Hinge"](None, 0.3)
    parts = [objective.joint_loss({"images": images, "texts": texts}, rows) for rows in (range(4), range(4, 7))]
    torch.testing.assert_close(sum(parts), dense_hinge(images, texts, 0.3))


def test_the_custom_decoder_trains(runs, tmp_path):
    (tmp_path / "parts.py").write_text(code_block("class GruDecoder("))
    runs.train(recipe="caption", decoder=f"{tmp_path}/parts.py:GruDecoder", decoder_args={"hidden": 8}, max_steps=1)
    assert runs.latest()["state_dict"]["text_decoder.gru.weight_hh_l0"].shape == (24, 8)


def test_troubleshooting_quotes_real_messages():
    """An ellipsis in a quotation stands for a value."""
    texts = "\n".join(path.read_text() for path in ROOT.glob("src/**/*.py"))
    quotations = re.findall(r"^> (.*)", (ROOT / "docs/troubleshooting.md").read_text(), re.MULTILINE)
    assert quotations
    assert [part for quotation in quotations for part in quotation.split("…") if part.strip() not in texts] == []
