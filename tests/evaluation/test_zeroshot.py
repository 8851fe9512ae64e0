import json
import shutil

import open_clip
import pytest
import torch
from PIL import Image

import clipmill
from clipmill.cli import main
from clipmill.config.train_config import TrainConfig
from clipmill.evaluation import imagenet
from clipmill.shards.writer import write_classification_set
from clipmill.sources.records import Alone
from tests.support.processes import Job
from tests.support.runs import command
from tests.support.samples import CLASSES, encode, picture

NAMES = [name.replace("_", " ") for name in CLASSES]
TEMPLATES = ["a {c}", "the {c} {on} a boat"]


@pytest.fixture
def benchmark_set(tmp_path, classes):
    files = sorted(classes.glob("*/*"))
    samples = [(p.stem, {"png": p.read_bytes(), "cls": b"%d" % CLASSES.index(p.parent.name)}) for p in files]
    write_classification_set(tmp_path / "set", samples, NAMES, TEMPLATES)
    return tmp_path / "set"


def dense_metrics(run, folder):
    model, transform, tokenizer = clipmill.load(run)
    prompts = [lambda name, template=template: template.replace("{c}", name) for template in TEMPLATES]
    classifier = open_clip.build_zero_shot_classifier(model, tokenizer, NAMES, prompts)
    files = sorted(folder.glob("*/*.png"))
    labels = torch.tensor([CLASSES.index(path.parent.name) for path in files])
    scores = model.encode_image(torch.stack([transform(Image.open(path)) for path in files])) @ classifier
    ranks = (scores > scores.gather(1, labels[:, None])).sum(1)
    recall = torch.stack([(ranks[labels == label] == 0).double().mean() for label in labels.unique()]).mean()
    top1, top5 = ((ranks < k).double().mean().item() for k in (1, 5))
    return pytest.approx({"acc1": top1, "acc5": top5, "mean_per_class_recall": recall.item(), "main_metric": top1})


@pytest.mark.parametrize("ranks", [None, 3])
def test_both_layouts_give_the_dense_figures_on_any_ranks(run, classes, benchmark_set, ranks):
    words = ["eval", str(run), "--json", "--batch-size", "5", "--workers", "1", "--device", "cpu"]
    for data, extra in ((benchmark_set, []), (classes, ["--template", TEMPLATES[0], "--template", TEMPLATES[1]])):
        job = Job(command, [*words, "--data", str(data), *extra], ranks=ranks)
        assert not any(job.wait()), job.stderr
        assert json.loads(job.stdout) == {
            "key": data.name,
            "dataset": data.name,
            "metrics": dense_metrics(run, classes),
        }


def test_damaged_and_stray_files_are_named_and_left_out(run, classes, tmp_path, capsys, logged):
    copy = shutil.copytree(classes, tmp_path / "copy")
    for name in ("bear/broken.JPG", "bear/notes.txt", "bear/._1.png", ".DS_Store", "bear/Thumbs.db"):
        (copy / name).write_text("x")
    words = ["eval", str(run / "checkpoints" / "epoch_latest.pt"), "--data", str(copy), "--workers", "0", "--json"]
    assert main([*words, "--device", "cpu", "--template", *TEMPLATES]) == 0
    assert json.loads(capsys.readouterr().out)["metrics"] == dense_metrics(run, classes)
    assert "1 file(s)" in logged[0]
    assert "bear/notes.txt" in logged[0]
    assert "1 of 24 images are left out" in logged[-1]
    assert "bear/broken.JPG" in logged[-1]


@pytest.mark.parametrize(
    ("file", "text", "expected"),
    [
        ("classnames.txt", "a\nb\nc\n", "names only classes 0 to 2"),
        ("classnames.txt", "a\n\nb\n", "line 2 is empty"),
        ("zeroshot_classification_templates.txt", "a photo\n", "has no {c}"),
        ("dataset_type.txt", "captioning\n", "says 'captioning'"),
        ("test/nshards.txt", "2\n", "1.tar is missing"),
        ("test/nshards.txt", "two\n", "must hold the number"),
    ],
)
def test_a_wrong_layout_is_explained(run, benchmark_set, capsys, file, text, expected):
    (benchmark_set / file).write_text(text)
    assert main(["eval", str(run), "--data", str(benchmark_set), "--workers", "0"]) == 2
    assert expected in capsys.readouterr().err


def test_evaluation_during_a_run_changes_nothing_and_is_made_up_after_a_stop(runs, classes, capsys):
    options = {"zeroshot_data": classes, "zeroshot_frequency": 1, "max_steps": 18, "force_patch_dropout": 0.5}
    for stop in (8, 16, None):
        runs.train(stop_after_step=stop, **options)
    runs.train("without", **options | {"zeroshot_data": None})
    runs.assert_same_bits("run", "without")
    assert list(runs.series(key="eval/zeroshot_top1")) == [0, 8, 16, 18]

    runs.train("without", **options)
    assert main(["eval", str(runs.output_dir / "run"), "--data", str(classes), "--json", "--device", "cpu"]) == 0
    top5 = json.loads(capsys.readouterr().out)["metrics"]["acc5"]
    assert runs.series("without", "eval/zeroshot_top5") == {18: top5}


def imagenet_folders(root, names):
    for number, name in enumerate(names):
        (root / name).mkdir(parents=True)
        picture(number).save(root / name / "0.png")
    return str(root)


def imagenet_names(path):
    data = imagenet.open_imagenet(str(path), TrainConfig(), Alone()).data
    assert data.templates[0] == "a bad photo of a {c}."
    assert len(data.templates) == 80
    return [data.class_names[data.label_of(record)] for record in data.source.read(range(len(data.source)))]


def test_imagenet_classes_go_by_their_names_and_not_their_order(tmp_path, logged):
    wnids = imagenet_folders(tmp_path / "val", ["n01443537", "n02099601", "n15075141"])
    assert imagenet_names(wnids) == ["goldfish", "Golden Retriever", "toilet paper"]
    numbered = imagenet_folders(tmp_path / "v2" / "matched-frequency", ["1", "207", "3", "999"])
    assert imagenet_names(tmp_path / "v2") == ["goldfish", "Golden Retriever", "tiger shark", "toilet paper"]
    assert len(logged) == 2
    assert "3 of ImageNet's 1,000" in logged[0]
    assert numbered not in logged[0]

    names = ["another word for tench", *open_clip.IMAGENET_CLASSNAMES[1:]]
    write_classification_set(tmp_path / "wds", [("a", {"png": encode(picture(0)), "cls": b"0"})], names, ["{c}"])
    assert imagenet_names(tmp_path / "wds") == imagenet_names(tmp_path / "wds" / "test" / "{0..0}.tar") == ["tench"]


@pytest.mark.parametrize("names", [["1", "1000"], ["n01443537", "n00000001"], ["cat", "dog"]])
def test_classes_that_are_not_imagenets_are_refused(run, tmp_path, cli, names):
    assert "are not ImageNet's" in cli("eval", run, "--imagenet-val", imagenet_folders(tmp_path, names), fails=2)


def test_imagenet_is_scored_against_all_classes_in_training_and_afterwards(runs, tmp_path, cli, monkeypatch):
    templates = open_clip.OPENAI_IMAGENET_TEMPLATES[:1]
    monkeypatch.setattr(imagenet, "OPENAI_IMAGENET_TEMPLATES", templates)
    folder = runs.train().folder
    model, transform, tokenizer = clipmill.load(folder)
    classifier = open_clip.build_zero_shot_classifier(model, tokenizer, open_clip.IMAGENET_CLASSNAMES, templates, 500)
    scores = model.encode_image(torch.stack([transform(picture(n)) for n in range(4)])) @ classifier
    for number, place in enumerate([0, 0, 3, 100]):
        path = tmp_path / "v2" / str(int(scores[number].argsort(descending=True)[place])) / f"{number}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        picture(number).save(path)
    [line] = cli("eval", folder, "--imagenet-v2", tmp_path / "v2", "--json", "--workers", 0, "--device", "cpu")
    assert (line["metrics"]["acc1"], line["metrics"]["acc5"]) == (0.5, 0.75)
    runs.train(imagenet_v2=tmp_path / "v2")
    assert runs.series(key="eval/imagenet_v2_top5") == {8: 0.75}
