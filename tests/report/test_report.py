"""`report.html` and `clipmill report`, read back with the standard library's HTML parser."""

import base64
import io
import json
import re
import shutil
import signal
import subprocess
import sys
from functools import partial
from html.parser import HTMLParser
from pathlib import Path
from xml.etree.ElementTree import TreeBuilder

import pytest
import torch
from PIL import Image

import clipmill
from clipmill.errors import InputError
from tests.support import sabotage
from tests.support.samples import CLASSES, pair, pair_shards

STORED = Path(__file__).parents[1] / "stored" / "version-1"
MARKUP = '</td></style><script src="x.js"></script><img src=x> & "so on"'


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self._builder = TreeBuilder()
        self.feed(path.read_text())
        self.root = self._builder.close()
        self.text = "\n".join(self.root.itertext())

    def handle_starttag(self, tag, attributes):
        self._builder.start(tag, dict(attributes))
        if tag in ("meta", "img"):
            self._builder.end(tag)

    def handle_endtag(self, tag):
        assert self._builder.end(tag).tag == tag

    def handle_data(self, data):
        self._builder.data(data)

    def chart(self, title):
        return self.root.find(f".//svg[@aria-label='{title}']")

    def rows(self, heading):
        table = next(each for each in self.root.iter("section") if each[0].text == heading).find(".//tbody")
        return [["".join(cell.itertext()) for cell in row] for row in table]

    def figures(self):
        return {pair[0].text: pair[1].text for pair in self.root.find(".//dl")}

    def read_off(self, title, shape):
        """The heights of a chart's first curve, as a person would read them from its linear axis."""
        chart = self.chart(title)
        low, *_, high = (float(text.text.rstrip("%")) for text in chart.findall("text[@text-anchor='end']"))
        points = chart.find(f".//{shape}").get("points").split()
        return [high - (high - low) * int(point.split(",")[1]) / 1000 for point in points]


def report_of(runs, name="run"):
    return Page(runs.output_dir / name / "report.html")


def write_metrics(folder, lines, tail=""):
    folder.mkdir(parents=True)
    (folder / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines) + tail)
    return folder


def test_every_launch_leaves_a_report_of_the_run_so_far(runs, classes):
    options = {"zeroshot_data": str(classes), "ema_decay": 0.5, "save_every_steps": 2}
    runs.train(stop_after_step=3, **options)
    assert report_of(runs).figures()["steps"] == "3 of 8"
    assert report_of(runs).root.find(".//img") is None
    assert runs.start(before=partial(sabotage.die_in_step, 6), **options).wait() == [-signal.SIGKILL]
    runs.train(**options)
    page = report_of(runs)
    assert [(row[2], row[5]) for row in page.rows("Starts and restarts")] == [
        ("0 to 3", "stopped: --stop-after-step"),
        ("from 3", "killed"),
        ("4 to 8", "finished"),
    ]
    assert [line.get("x1") for line in page.chart("Loss").findall("line[@class='restart c0']")] == ["37.5%", "50.0%"]
    assert page.read_off("Loss", "polyline") == pytest.approx(list(runs.series().values()), abs=0.005)
    assert page.figures()["zeroshot_top1"] == f"{runs.series(key='eval/zeroshot_top1')[8]:.1%}"
    assert len(page.chart("zeroshot_top1").findall(".//polyline")) == 2
    shown = dict(page.rows("Options that are not the defaults"))
    assert shown["--ema-decay"] == "0.5"
    assert not shown.keys() & {"--wd", "--aug-cfg", "--fsdp", "--template"}
    prompts = {f"a photo of a {name.replace('_', ' ')}." for name in CLASSES}
    assert {line.text for line in page.root.iterfind(".//li/span")} <= prompts

    (runs.output_dir / "run" / "report.html").unlink()
    runs.train(**options)
    assert report_of(runs).text == page.text


def test_the_pictures_have_the_models_best_captions_and_all_text_stays_text(runs, tmp_path):
    members = {number: pair(number)[1] for number in range(6)}
    members[0]["txt"], members[5]["jpg"] = MARKUP.encode(), b"<html>"
    shards = pair_shards(tmp_path / "<b>shards", 6, replace=members)
    options = {"train_data": str(shards), "description": MARKUP, "max_damaged_fraction": 1}
    folder = runs.train("<i>run", global_batch_size=4, max_steps=3, **options).folder
    page = report_of(runs, "<i>run")
    assert not {element.tag for element in page.root.iter()} & {"script", "b", "i", "link", "a"}
    assert page.root.find(".//h1").text == "<i>run"
    assert page.root.find(".//article/p").text == MARKUP
    assert MARKUP in "".join(page.root.find(".//div[@class='cards']").itertext())
    assert not re.search(r"url\(|@import|href=", (folder / "report.html").read_text())
    assert page.figures()["skipped samples"] == str(len(runs.lines("<i>run", "damaged.jsonl"))) != "0"
    assert page.rows("Skipped samples")[0][2].startswith(f"00005 in {shards}")

    model, transform, tokenizer = clipmill.load(folder)
    captions = list(dict.fromkeys(each["txt"].decode() for each in members.values()))
    originals = {(image := Image.open(io.BytesIO(members[n]["jpg"]))).size: image for n in range(5)}
    cards = page.root.findall(".//figure[@class='card']")
    assert len(cards) == len(originals) == 5
    for card in cards:
        jpeg = base64.b64decode(card[0].get("src").removeprefix("data:image/jpeg;base64,"))
        with torch.no_grad():
            image = model.encode_image(transform(originals[Image.open(io.BytesIO(jpeg)).size])[None], normalize=True)
            scores, order = (model.encode_text(tokenizer(captions), normalize=True) @ image[0]).topk(3)
        assert [line.text[:100] for line in card.iterfind(".//span")] == [captions[n][:100] for n in order]
        assert [float(score.text) for score in card.iterfind(".//small")] == pytest.approx(scores.tolist(), abs=0.01)


def test_validation_pictures_come_first_with_all_of_their_captions(runs, classes, tmp_path):
    path, captions = classes / "apple" / "0.png", {"a red dog", "two hats"}
    (tmp_path / "pairs.csv").write_text("filepath,title\n" + "".join(f"{path},{text}\n" for text in captions))
    runs.train(val_data=str(tmp_path / "pairs.csv"), zeroshot_data=str(classes), max_steps=1, best_metric="val_loss")
    [card] = report_of(runs).root.findall(".//figure[@class='card']")
    assert {line.text for line in card.iterfind(".//li[@class='right']/span")} == captions
    assert report_of(runs).figures()["val_loss"] == f"{runs.series(key='eval/val_loss')[1]:.4g}"


def test_a_failed_launch_leaves_a_report_in_its_bucket(runs, bucket, tmp_path, cli):
    shards = pair_shards(tmp_path / "shards", 12, replace={3: {"jpg": b"", "txt": b"a dog"}})
    with pytest.raises(InputError, match="damaged"):
        runs.train(train_data=str(shards), output_dir=bucket.url, max_damaged_fraction=0)
    runs.download(bucket)
    assert re.match("failed: .* samples are damaged", report_of(runs).rows("Starts and restarts")[0][5])
    cli("report", f"{bucket.url}/run", "-o", tmp_path / "again.html")
    assert Page(tmp_path / "again.html").text == report_of(runs).text


def test_a_failure_to_draw_does_not_fail_the_run(runs, monkeypatch, logged):
    for name in ("draw_page", "write_gallery"):
        monkeypatch.setattr(f"clipmill.run.launch_report.{name}", lambda *_: 1 / 0)
    assert runs.train(max_steps=1).finished
    assert sum("ZeroDivisionError" in line for line in logged) == 2


def test_stored_runs_are_compared_without_torch(tmp_path):
    """The older has no record of launches and no pictures."""
    older, newer = (shutil.copytree(STORED / "run", tmp_path / name / "run") for name in ("older", "newer"))
    shutil.copytree(STORED / "report", newer, dirs_exist_ok=True)
    options = newer / "config.yaml"
    options.write_text(re.sub(r"(?m)^wd: .*", "wd: 0.5", options.read_text()))
    program = "import sys; from clipmill.cli import main; sys.exit(main() or 'torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", program, "report", older, newer, "-o", tmp_path / "both.html"], check=True)
    page = Page(tmp_path / "both.html")
    assert [title.text for title in page.chart("Loss").iterfind(".//polyline/title")] == ["older/run", "newer/run"]
    assert page.rows("Options that differ") == [["--wd", "0.2", "0.5"]]
    assert [(row[0], row[2]) for row in page.rows("Starts and restarts")] == [
        ("newer/run", "0 to 2"),
        ("newer/run", "2 to 3"),
    ]
    assert len(page.root.findall(".//img")) == 2


def test_a_long_run_makes_a_small_page_that_still_shows_a_spike(tmp_path, cli):
    losses = {54_321: 9.0, 70_000: None}
    timing = {"samples_per_second": 16, "data_wait": 0.125}
    lines = ({"step": n, "samples_seen": 8 * n, "loss": losses.get(n, 1.0), **timing} for n in range(1, 100_001))
    cli("report", write_metrics(tmp_path / "long", lines, tail='{"step": 100001, "lo'), "-o", tmp_path / "long.html")
    page = Page(tmp_path / "long.html")
    assert (tmp_path / "long.html").stat().st_size < 100_000
    assert page.figures()["steps"] == "100,000"
    assert max(page.read_off("Loss", "polygon")) == pytest.approx(9, abs=0.01)
    assert page.read_off("Waiting for data", "polyline")[0] == pytest.approx(25, abs=0.1)


def test_runs_with_other_batch_sizes_line_up_by_samples_and_odd_values_draw(tmp_path, cli):
    values = {"loss": 0, "lr": 1e-30, "logit_bias": -10.0, "grad_norm": None, "eval/val_loss": 0.5, "x": 1e300}
    folders = [write_metrics(tmp_path / str(n), [{"step": n, "samples_seen": 64, **values}]) for n in (1, 2)]
    cli("report", *folders, write_metrics(tmp_path / "empty", []), "-o", tmp_path / "new" / "all.html")
    page = Page(tmp_path / "new" / "all.html")
    assert [dot.get("cx") for dot in page.chart("Loss").iter("circle")] == ["100.00%"] * 2
    assert page.rows("Evaluation") == [["val_loss", "0.5", "0.5", "\N{EN DASH}"]]


def test_wrong_input(tmp_path, cli):
    assert "Give a run folder" in cli("report", tmp_path, "-o", tmp_path / "page.html", fails=2)
    assert "is a folder" in cli("report", STORED / "run", "-o", tmp_path, fails=2)
    assert not list(tmp_path.iterdir())
