"""The README's Python and the example notebook run as they are written."""

import html
import re
from pathlib import Path

import nbclient
import nbformat
import pandas as pd
import pytest

from tests.support.published import embed_with_transformers, tiny_transformers_model
from tests.support.samples import caption, picture

ROOT = Path(__file__).parents[2]


@pytest.fixture(autouse=True)
def _tiny_siglip(tmp_path, monkeypatch):
    """transformers takes a folder of that name instead of the Hub's model."""
    monkeypatch.chdir(tmp_path)
    tiny_transformers_model(tmp_path / "google" / "siglip-base-patch16-224", "siglip")


def test_the_readme_fine_tunes_and_searches(capsys):
    rows = [{"image": f"{number}.png", "caption": f"{caption(number)} {number}"} for number in range(60)]
    for number, row in enumerate(rows):
        picture(number).save(row["image"])
    pd.DataFrame(rows).to_csv("catalogue.csv", index=False)
    blocks = re.findall(r"^```python\n(.*?)^```", (ROOT / "README.md").read_text(), re.DOTALL | re.MULTILINE)
    [program] = [block for block in blocks if "encode_texts" in block]
    names = {}
    exec(program, names)
    printed = re.findall(r"(\d+)\.png", capsys.readouterr().out)

    assert names["run"].finished
    names["clipmill"].export(names["run"].folder, "tuned", format="transformers")
    [query] = re.findall(r'encode_texts\("(.*)"\)', program)
    images, [text] = embed_with_transformers("tuned", [picture(number) for number in range(60)], [query])
    assert list(map(int, printed)) == (images @ text).topk(5).indices.tolist()


@pytest.mark.slow
def test_the_notebook_runs_in_a_kernel_with_progress_bars_and_an_inline_report(tmp_path, monkeypatch):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))
    monkeypatch.setenv("JUPYTER_DATA_DIR", str(tmp_path / "jupyter"))  # so that the kernel is this environment's
    notebook = nbformat.read(ROOT / "examples" / "fine_tune_and_search.ipynb", as_version=4)
    nbclient.NotebookClient(notebook, timeout=240).execute()
    _, training, report, search = [cell.outputs for cell in notebook.cells if cell.cell_type == "code"]

    pages = [output.get("data", {}).get("text/html", "") for output in training]
    [(done, total)] = re.findall(r'training <progress value="(\d+)" max="(\d+)"', "".join(pages))
    assert done == total
    assert re.findall(r"[\r\x1b]", "".join(output.get("text", "") for output in training)) == []
    [page] = re.findall(r'^<iframe [^>]*srcdoc="([^"]*)"></iframe>$', report[-1].data["text/html"])
    assert "<svg" in html.unescape(page)
    assert sum("image/png" in output.get("data", {}) for output in search) == 4
