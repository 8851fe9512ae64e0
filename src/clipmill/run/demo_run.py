"""Drawing a recipe's demo data, and training on it."""

import shutil
from pathlib import Path

from clipmill.config.layers import merge_layers
from clipmill.config.resolve import resolve
from clipmill.config.train_config import TrainConfig
from clipmill.errors import ClipmillError
from clipmill.hooks.throughput import loader_log
from clipmill.options.base import RawOptions
from clipmill.options.derived import import_paths_in
from clipmill.options.model import ModelOptions
from clipmill.options.yaml_files import read_options, shipped_config
from clipmill.recipes.lookup import find_recipe
from clipmill.recipes.recipe import Demo, Stage
from clipmill.recipes.shared.scenes_demo import SCENES_DEMO
from clipmill.run.folder import RunFolder
from clipmill.run.load import open_model
from clipmill.run.trainer import train
from clipmill.scores import PREFIX
from clipmill.storage.lock import exclusive_use
from clipmill.terminal import log, muted


@muted(loader_log)  # its models are so small that loading takes much of a step, whatever the user does
def run_demo(typed: TrainConfig, folder: Path) -> tuple[Demo, dict[int, float], list[str]]:
    """Returns the demo, its metric by step, and its lines about the trained model. `typed` overrides its options."""
    recipe, data = find_recipe(typed), folder / "data"
    demo = recipe.demo or SCENES_DEMO
    own = {**demo.places(data), "output_dir": folder.parent, "name": folder.name}
    config = merge_layers(_settings(demo.settings), ("demo", own), ("", typed.model_dump(exclude_unset=True)))
    config = resolve(config, recipe.options)
    with exclusive_use(data):
        if not (data / "model").exists():  # made last, so that work which was cut short is done again
            demo.draw(data)
            (data / "model").mkdir()
        shutil.copyfile(shipped_config("demo/open_clip_config.json"), data / "model" / "open_clip_config.json")
        for stage in demo.stages(data) if demo.stages else ():
            _train_stage(stage, data, config.device)
    result = train(config)
    key = PREFIX + demo.metric
    scores = {line["step"]: line[key] for line in RunFolder.of(config).evaluations() if key in line}
    examples = []
    if demo.examples and result.checkpoint:
        built = open_model(ModelOptions(model=str(result.checkpoint)), allowed=import_paths_in(config)).built
        examples = demo.examples(data, config, built)
    return demo, scores, examples


def _train_stage(stage: Stage, data: Path, device: str) -> None:
    """Like any other run, it resumes, or finds that it is finished."""
    log.info(f"training {stage.purpose}")
    options = {**stage.options, "output_dir": data, "name": stage.name, "device": device, "report_to": "none"}
    result = train(merge_layers(_settings(stage.settings), ("", options)))
    if not result.finished:
        raise ClipmillError(f"{result.folder} was stopped at step {result.step:,}. The same command continues.")


def _settings(name: str) -> tuple[str, RawOptions]:
    return name, read_options(shipped_config(name))
