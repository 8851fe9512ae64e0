import io
import json
import shutil
from pathlib import Path

import numpy as np
import pyarrow
import pytest
import torch
from sklearn import metrics as reference

import clipmill
from clipmill.errors import InputError
from clipmill.evaluation.results import Results
from clipmill.evaluation.tasklist import DATACOMP, Entry, averages, read_tasklist
from clipmill.shards.writer import write_classification_set
from tests.support.processes import Job
from tests.support.runs import command
from tests.support.samples import encode, picture

QUIET = ["--workers", 0, "--device", "cpu", "--batch_size", 7]
NAMES = ["dog", "boat", "кошка", "猫", "hats", "red", "two", "naïve"]
COUNT = 31
DRAWS = np.random.default_rng(0)
GROUPS, FLAGS = DRAWS.integers(0, 2, (COUNT, 4)), DRAWS.integers(0, 2, (COUNT, len(NAMES)))
GROUPED = ["wilds/iwildcam", "wilds/fmow", "fairness/dollar_street", "fairness/geode", "vtab/pets"]
FLICKR = "retrieval/flickr_1k_test_image_text_retrieval"
PUZZLES = [(NAMES[n], DRAWS.permutation(COUNT)[:size].tolist()) for n, size in enumerate([5, 10, 12, 10])]


def npy(values):
    np.save(file := io.BytesIO(), values)
    return file.getvalue()


@torch.no_grad()
def similarities(run, texts):
    model, transform, tokenizer = clipmill.load(run)
    images = model.encode_image(torch.stack([transform(picture(n)) for n in range(COUNT)]), normalize=True)
    return (images @ model.encode_text(tokenizer(texts), normalize=True).T).numpy()


def write_cached(root, name, rows):
    path = root / "hf_cache" / f"nlphuji___{name}" / "TEST" / "1.0.0" / "abc" / f"{name}-test.arrow"
    path.parent.mkdir(parents=True)
    table = pyarrow.Table.from_pylist(rows)
    with pyarrow.ipc.new_stream(path, table.schema) as writer:
        writer.write_table(table)


@pytest.fixture(scope="module")
def labels(run):
    """Right for every other image, so that no metric is trivially zero."""
    order = np.argsort(-similarities(run, NAMES), axis=1)
    return np.array([order[n, n % 2 * (n % 7)] for n in range(COUNT)])


@pytest.fixture(scope="module")
def suite(tmp_path_factory, labels):
    root = tmp_path_factory.mktemp("suite")

    def write(key, arrays, names=NAMES, templates=("{c}",)):
        folder = root / f"wds_{key.removeprefix('fairness/').replace('/', '-')}_test"
        members = [{"png": encode(picture(n)), "cls": b"%d" % labels[n], "npy": npy(arrays[n])} for n in range(COUNT)]
        write_classification_set(folder, [(str(n), each) for n, each in enumerate(members)], names, templates)
        return folder

    for key in GROUPED:
        write(key, GROUPS)
    (write("tags", FLAGS) / "dataset_type.txt").write_text("multilabel")
    write("wilds/camelyon17", [*GROUPS[:-1], np.array([None, None])])  # a pickle, which only the last rank meets
    questions = ("race", "gender", "age", "toxic")
    write(
        "fairness/fairface", GROUPS, [f"{q}:{n}" for q in questions for n in NAMES[:2]], [q + ":{c}" for q in questions]
    )
    (root / "hf_cache" / "downloads").mkdir(parents=True)
    cells = [{"bytes": None, "path": f"/elsewhere/hf_cache/downloads/{n}.png"} for n in range(COUNT)]
    for n in range(COUNT):
        picture(n).save(root / "hf_cache" / "downloads" / f"{n}.png")
    pairs = [{"image": cells[n], "caption": [name], "filename": "x"} for n, name in enumerate(NAMES)]
    write_cached(root, FLICKR.removeprefix("retrieval/"), pairs)
    puzzles = [
        {"cue": cue, "candidates": shown, "associations": shown[:3], "candidate_images": [cells[n] for n in shown]}
        for cue, shown in PUZZLES
    ]
    write_cached(root, "winogavil", puzzles)
    keys = ["wilds/camelyon17", *GROUPED, "mnist", "tags", "fairness/fairface", FLICKR, "misc/winogavil"]
    (root / "tasklist.yml").write_text("".join(f"{key}:\n  size: {COUNT}\n" for key in keys))
    (root / "pets.yml").write_text("vtab/pets:\n  name: Pets\n")
    return root


def expected_main_metrics(run, labels):
    scores = similarities(run, NAMES)
    said, columns = scores.argmax(1), range(len(NAMES))
    groups = [GROUPS[:, 0] == group for group in (0, 1)]
    worst = min(reference.accuracy_score(labels[own], said[own]) for own in groups)
    jaccard = []
    for cue, shown in PUZZLES[1:]:
        chosen = np.argsort(similarities(run, [f"A {cue}"])[shown, 0])[-3:]
        jaccard.append(reference.jaccard_score(np.arange(len(shown)) < 3, np.isin(np.arange(len(shown)), chosen)))
    return {
        "wilds/iwildcam": reference.f1_score(labels, said, average="macro", labels=np.unique(labels)),
        "wilds/fmow": worst,
        "fairness/dollar_street": min(
            reference.top_k_accuracy_score(labels[own], scores[own], k=5, labels=columns) for own in groups
        ),
        "fairness/geode": worst,
        "vtab/pets": reference.recall_score(labels, said, average="macro", labels=np.unique(labels)),
        "tags": reference.average_precision_score(FLAGS, scores),
        "fairness/fairface": None,
        FLICKR: np.mean([scores[: len(NAMES)].argmax(axis) == columns for axis in (0, 1)]),
        "misc/winogavil": np.mean(jaccard),
    }


def lines_of(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@pytest.mark.parametrize("ranks", [None, 3])
def test_the_suite_equals_scikit_learn_and_names_what_it_cannot_score(run, suite, labels, tmp_path, ranks):
    words = ["eval", "--train_output_dir", run, "--data_dir", suite, "--output_dir", tmp_path]
    job = Job(command, [*words, "--tasklist", suite / "tasklist.yml", *QUIET], ranks=ranks)
    assert not any(job.wait()), job.stderr
    found = {line["key"]: line["metrics"] for line in lines_of(tmp_path / "eval_results.jsonl")}
    expected = expected_main_metrics(run, labels)
    assert {key: metrics["main_metric"] for key, metrics in found.items()} == pytest.approx(expected)
    gender = similarities(run, NAMES[:2]).argmax(1)
    assert found["fairness/fairface"]["acc_gender_avg"] == pytest.approx(np.mean(gender == GROUPS[:, 1]))

    mean = np.mean([score for score in expected.values() if score is not None])
    assert f"Average  {mean:.2%} (over 8 task(s), not DataComp's 38" in job.stdout
    assert "2 of 11 tasks could not be scored" in job.stderr
    not_scored = json.loads((tmp_path / "eval_summary.json").read_text())["not_scored"]
    assert "wds_mnist_test" in not_scored["mnist"]
    assert "plain number" in not_scored["wilds/camelyon17"]


def test_finished_tasks_are_skipped_only_for_the_same_weights(runs, suite, cli, tmp_path, logged):
    data = shutil.copytree(suite / "wds_vtab-pets_test", tmp_path / "data" / "wds_vtab-pets_test")
    folder = runs.train(stop_after_step=4).folder
    (folder / "info.pkl").write_bytes(b"not a pickle")
    words = ["eval", "--train_output_dir", folder, "--data_dir", data.parent, "--tasklist", suite / "pets.yml", *QUIET]
    first = cli(*words, "--json")
    moved = data.rename(tmp_path / "moved")
    assert cli(*words, "--json") == first
    assert first[0]["dataset"] == "Pets"

    runs.train()
    assert "1 of 1 tasks could not be scored" in cli(*words, fails=2)
    moved.rename(data)
    cli(*words)
    [earlier] = folder.glob("eval_results.earlier-*.jsonl")
    steps = [[line["clipmill"]["step"] for line in lines_of(path)] for path in (earlier, folder / "eval_results.jsonl")]
    assert steps == [[4], [8]]


def test_data_and_results_in_a_bucket_with_bare_weights(run, model, suite, labels, cli, bucket):
    bucket.upload(suite / "wds_vtab-pets_test", "data/wds_vtab-pets_test")
    words = ["--use_model", f"{model} {run}/checkpoints/epoch_latest.pt", "--tasklist", suite / "pets.yml", *QUIET]
    cli("eval", *words, "--data_dir", f"{bucket.url}/data", "--output_dir", f"{bucket.url}/out")
    score = json.loads(bucket.get("out/eval_results.jsonl"))["metrics"]["acc1"]
    assert score == pytest.approx(np.mean(similarities(run, NAMES).argmax(1) == labels))


def test_a_sweep_goes_from_the_starting_weights_to_the_trained_ones(run, runs, shards, cli):
    tuned = runs.train(pretrained=run / "checkpoints" / "epoch_latest.pt", seed=1).folder
    words = ["--data", shards, "--val-num-samples", 20, "--json", *QUIET]
    lines = cli("eval", tuned, *words, "--alpha", 0, 0.5, 1)
    assert [line["alpha"] for line in lines] == [0, 0.5, 1]
    assert len({line["metrics"]["loss"] for line in lines}) == 3
    assert [line["metrics"] for line in lines[::2]] == [
        cli("eval", each, *words)[0]["metrics"] for each in (run, tuned)
    ]
    assert "no EMA weights" in cli("eval", tuned, *words, "--ema", fails=2)


def test_the_moving_average_gets_the_scores_that_the_run_logged(runs, shards, cli):
    folder = runs.train(ema_decay=0.9, val_data=shards, val_num_samples=20).folder
    [line] = cli("eval", folder, "--val-data", shards, "--val-num-samples", 20, "--ema", "--json", *QUIET)
    plain, averaged = (runs.series(key=f"eval/{prefix}val_loss")[8] for prefix in ("", "ema_"))
    assert line["metrics"]["loss"] == pytest.approx(averaged, 1e-5) != plain


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        (["--train_output_dir", "run", "--submit"], "--submit is for DataComp's leaderboard"),
        (["--train_output_dir", "run"], "Give --data-dir"),
        (["--use_model", "ViT-B-32", "--data_dir", "."], "one pair of quotes"),
        (["RN50", "--data_dir", "."], "Give --output-dir"),
        (["RN50", "--data_dir", ".", "--data", "."], "and --data is not"),
        (["--train_output_dir", ".", "--data_dir", "."], "info.pkl is never loaded"),
    ],
)
def test_wrong_flags_are_explained(cli, tmp_path, monkeypatch, words, expected):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "info.pkl").touch()
    assert expected in cli("eval", *words, fails=2)


def test_the_averages_are_complete_only_over_datacomps_tasks():
    scores = {entry: None if "Face" in entry.name else number / 40 for number, entry in enumerate(DATACOMP)}
    means = averages(scores)
    assert [(mean.tasks, mean.is_complete) for mean in means] == [(n, True) for n in (1, 6, 13, 3, 38)]
    assert means[-1].score == pytest.approx(18.5 / 40)
    swapped = averages(scores | {DATACOMP[1]: None, Entry("mine", "Mine"): 1.0})[-1]
    assert swapped.tasks == 38
    assert not swapped.is_complete


@pytest.mark.parametrize(
    ("text", "expected"),
    [("a:\nb:\na:\n", "lists a twice"), ("- a\n", "must map"), ("a:\nname: A\n", "indented"), ("a:\n\tb: 1", "line 2")],
)
def test_a_wrong_task_list_is_explained(tmp_path, text, expected):
    (tmp_path / "tasks.yml").write_text(text)
    with pytest.raises(InputError, match=expected):
        read_tasklist(str(tmp_path / "tasks.yml"))


def test_stored_results_are_still_read(tmp_path):
    path = Path(shutil.copy(Path(__file__).parents[1] / "stored" / "eval_results.jsonl", tmp_path))
    assert Results.open(path, "0" * 32, 8).lines["mnist"]["metrics"]["main_metric"] == 0.5
