"""How `load`, `eval` and `export` use a stored captioner."""

from clipmill.evaluation.retrieval import RetrievalTask
from clipmill.evaluation.task import Task
from clipmill.options.common import CommonOptions
from clipmill.recipes.caption.assembly import is_captioner, rebuild_captioner
from clipmill.recipes.caption.caption_task import CaptionTask
from clipmill.recipes.caption.captioner_format import CAPTIONER_FORMAT, read_captioner_folder
from clipmill.recipes.caption.options import CaptionOptions, SearchOptions
from clipmill.recipes.recipe import ModelKind
from clipmill.sources.captioned_images import open_captioned
from clipmill.sources.records import Team


def _task_for(task: Task, path: str, config: CommonOptions, team: Team) -> Task:
    assert isinstance(config, CaptionOptions)
    return CaptionTask(task.data if isinstance(task, RetrievalTask) else open_captioned(path, config, team), config)


CAPTIONER = ModelKind(
    is_captioner,
    rebuild_captioner,
    CAPTIONER_FORMAT,
    read_captioner_folder,
    _task_for,
    list(SearchOptions.model_fields),
)
