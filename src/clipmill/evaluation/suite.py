"""Finding and opening a task's data, where DataComp's `download_evalsets.py` leaves it."""

from clipmill.errors import InputError, listing
from clipmill.evaluation.group_robustness import FURTHER_SCORES, FacesTask
from clipmill.evaluation.retrieval import RetrievalTask
from clipmill.evaluation.task import Task
from clipmill.evaluation.task_factory import open_recognised
from clipmill.evaluation.tasklist import FACES
from clipmill.evaluation.winogavil import WinogavilTask
from clipmill.evaluation.zeroshot import ZeroShotTask
from clipmill.options.common import CommonOptions
from clipmill.sources.records import Team
from clipmill.sources.winogavil_data import open_puzzles
from clipmill.storage.urls import Place


def open_suite_task(key: str, data_dir: Place, config: CommonOptions, team: Team) -> Task:
    kind, _, rest = key.partition("/")
    names = {"fairness": [rest, key], "retrieval": [key, rest]}.get(kind, [key])
    folders = [data_dir / f"wds_{name.replace('/', '-')}{end}" for end in ("_test", "") for name in names]
    folder = team.on_main(lambda: next((str(folder) for folder in folders if folder.is_dir()), None))
    cache = data_dir / "hf_cache"
    if key == "misc/winogavil":
        return WinogavilTask(open_puzzles(team.on_main(lambda: _cached_tables(cache, rest)), str(cache)))
    if folder is None and kind == "retrieval":
        tables = team.on_main(lambda: _cached_tables(cache, rest, f"{folders[0]}, and no "))
        columns = {"csv_img_key": "image", "csv_caption_key": "caption", "data_root": str(cache)}
        return RetrievalTask.open("::".join(map(str, tables)), config.model_copy(update=columns), team).as_benchmark()
    if folder is None:
        raise InputError(f"There is no {folders[0]}.")
    if key in FACES:
        return FacesTask.open(folder, config, team)
    if key in FURTHER_SCORES:
        return ZeroShotTask.open(folder, config, team, FURTHER_SCORES[key])
    task = open_recognised(folder, config, team, "retrieval" if kind == "retrieval" else None)
    return task.as_benchmark() if isinstance(task, RetrievalTask) else task


def _cached_tables(cache: Place, name: str, also_missing: str = "") -> list[Place]:
    """The test split in the cache of Hugging Face's `datasets`: <data set>/<configuration>/<version>/<hash>/."""
    folder = cache / f"nlphuji___{name}"
    found: list[Place] = sorted(folder.glob("*/*/*/*-test*.arrow"), key=str)
    tables = [table for table in found if not table.parent.name.endswith(".incomplete")]
    if not tables:
        raise InputError(f"There is no {also_missing}test split under {folder}.")
    if len(versions := sorted({str(table.parent) for table in tables})) > 1:
        raise InputError(f"{folder} has several versions. Keep one:{listing(versions)}")
    return tables
