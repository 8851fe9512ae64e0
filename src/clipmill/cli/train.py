import argparse
import json
import os

from clipmill.api.train import train
from clipmill.config.flags import add_train_flags, preselect, show_recipe_flags, typed_options
from clipmill.config.imported_options import check_names, with_imported_options
from clipmill.config.layers import merge_layers
from clipmill.config.phases import phase_configs
from clipmill.config.resolve import resolve, with_name
from clipmill.config.scales import with_scale
from clipmill.config.train_config import RECIPE_OPTIONS, TrainConfig
from clipmill.errors import InputError
from clipmill.options.base import Options
from clipmill.options.derived import recipe_family
from clipmill.options.import_paths import is_import_path
from clipmill.options.yaml_files import read_options, to_yaml
from clipmill.terminal import is_first_process, log, muted


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s (--model MODEL | --scale SCALE) --train-data DATA [options]"
    parser.add_argument(
        "--config",
        metavar="FILE",
        help="Read options from a YAML file, whose keys are the flags' names. Flags override it",
    )
    parser.add_argument(
        "--print-config", action="store_true", help="Print the merged options as YAML, and exit without training"
    )
    parser.add_argument(
        "--dry-run",
        action="store_true",
        help="Check the options, data and model, print the plan with its warnings, and exit without training",
    )
    parser.add_argument("--world-size", type=int, metavar="N", help="With --dry-run, plan for N ranks")
    parser.add_argument("--json", action="store_true", help="Print the plan or the result as JSON")
    add_train_flags(parser)
    recipes = "".join(f"\n  {name:<12} {group.__doc__}" for name, group in RECIPE_OPTIONS.items())
    parser.epilog = f"Recipes (`--recipe R --help` also shows the options of R):{recipes}"
    parser.formatter_class = argparse.RawDescriptionHelpFormatter


def add_flags_of_recipe(parser: argparse.ArgumentParser, words: list[str], asks_for_help: bool) -> None:
    """For the recipe that these words choose, if they do. One from outside is imported for that."""
    known = parser.parse_known_args(words)[0]
    typed = typed_options(known)
    if not getattr(known, "config", None) and not typed.keys() & {"recipe", "method_type", "scale"}:
        return
    try:
        with muted(log):  # the notes on the flags come when they are parsed in earnest
            config = config_of(known)
    except InputError:
        if asks_for_help:
            return  # the common help is what a mistake calls for
        raise
    family = recipe_family(config)
    show_recipe_flags(parser, family, RECIPE_OPTIONS[family])
    if own := _imported_options(config):
        check_names(config.recipe, own)
        show_recipe_flags(parser, config.recipe, own)
        if "method_type" not in typed:
            preselect(parser, "recipe", config.recipe)  # even if only a preset names it


def resolve_options(config: TrainConfig) -> TrainConfig:
    """But for a run that continues another, whose options come later: the parent may not even have begun."""
    if config.continue_from:
        return with_name(config)
    recipe_options = _options_if_importable(config)
    config = resolve(config, recipe_options)
    phase_configs(config, recipe_options)
    return config


def config_of(arguments: argparse.Namespace) -> TrainConfig:
    layers = [(arguments.config, read_options(arguments.config))] if getattr(arguments, "config", None) else []
    return with_scale(merge_layers(*layers, ("", typed_options(arguments))))


def run(arguments: argparse.Namespace) -> None:
    config = config_of(arguments)
    if arguments.world_size is not None and not (arguments.dry_run and arguments.world_size > 0):
        raise InputError("--world-size takes a positive number and goes with --dry-run. torchrun starts real ranks.")
    if arguments.print_config:
        # A derived name stays out, or every variation of the printed file would continue one run.
        if config.continue_from:
            shown = _with_parents_options(with_name(config)).model_copy(update={"name": config.name})
        elif config.train_data or config.phases:
            shown = resolve_options(config).model_copy(update={"name": config.name})
        else:
            shown = with_imported_options(config, _options_if_importable(config))
        output = shown.model_dump_json() if arguments.json else to_yaml(shown, with_launch_options=True).rstrip()
    elif arguments.dry_run:
        world_size = arguments.world_size or int(os.environ.get("WORLD_SIZE", 1))
        output = _plan(resolve_options(config), world_size, as_json=arguments.json)
    else:
        if not is_import_path(config.recipe):
            resolve_options(config)  # mistakes show before torch is imported
        output = _train(config, as_json=arguments.json)
    if is_first_process():
        print(output)


def _options_if_importable(config: TrainConfig) -> type[Options] | None:
    """A recipe that cannot be imported here is no fault yet, unless options depend on it."""
    try:
        return _imported_options(config)
    except InputError:
        if config.model_extra:
            raise
        return None


def _imported_options(config: TrainConfig) -> type[Options] | None:
    if not is_import_path(config.recipe):
        return None

    from clipmill.recipes.lookup import find_recipe

    options = find_recipe(config).options
    return None if options in RECIPE_OPTIONS.values() else options


def _with_parents_options(config: TrainConfig) -> TrainConfig:
    from clipmill.checkpoint.discovery import ALONE
    from clipmill.run.folder import RunFolder
    from clipmill.run.parent import completed, find_outset

    return completed(config, find_outset(config, RunFolder.of(config), None, ALONE)[0].parent)


def _plan(config: TrainConfig, world_size: int, *, as_json: bool) -> str:
    from clipmill.run.dry_run import rehearse
    from clipmill.run.phase_trials import describe_phases
    from clipmill.run.plan import plan_alone
    from clipmill.run.plan_summary import format_summary, plan_as_json, plan_summary

    plan = plan_alone(config, world_size)
    rehearse(plan)
    facts, lines = describe_phases(plan)
    return json.dumps(plan_as_json(plan) | facts) if as_json else "\n".join(format_summary(plan_summary(plan) | lines))


def _train(config: TrainConfig, *, as_json: bool) -> str:
    result = train(config)
    facts = {name: value for name, value in vars(result).items() if name != "history"}
    facts |= {"finished": result.finished, "metrics": result.metrics}
    return json.dumps(facts, default=str) if as_json else str(result.folder)
