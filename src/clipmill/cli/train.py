import argparse
import json
import os

from clipmill.config.flags import add_train_flags, typed_options
from clipmill.config.layers import merge_layers
from clipmill.config.resolve import resolve
from clipmill.config.scales import with_scale
from clipmill.config.train_config import TrainConfig
from clipmill.errors import InputError
from clipmill.options.yaml_files import read_options, to_yaml
from clipmill.terminal import is_first_process


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s (--model MODEL | --scale SCALE) --train-data DATA [options]"
    parser.add_argument("--config", metavar="FILE", help="a YAML file of options; flags override it")
    parser.add_argument("--print-config", action="store_true", help="print the options as YAML, and train nothing")
    parser.add_argument("--dry-run", action="store_true", help="check the data, print the plan, and train nothing")
    parser.add_argument("--world-size", type=int, metavar="N", help="with --dry-run, plan for N ranks")
    parser.add_argument("--json", action="store_true", help="print the plan or the result as JSON")
    add_train_flags(parser)


def config_of(arguments: argparse.Namespace) -> TrainConfig:
    layers = [(arguments.config, read_options(arguments.config))] if arguments.config else []
    return with_scale(merge_layers(*layers, ("", typed_options(arguments))))


def run(arguments: argparse.Namespace) -> None:
    config = config_of(arguments)
    if arguments.world_size is not None and not (arguments.dry_run and arguments.world_size > 0):
        raise InputError("--world-size takes a positive number and goes with --dry-run. torchrun starts real ranks.")
    if arguments.print_config:
        # A derived name stays out, or every variation of the printed file would continue one run.
        shown = resolve(config).model_copy(update={"name": config.name}) if config.train_data else config
        output = shown.model_dump_json() if arguments.json else to_yaml(shown, with_launch_options=True).rstrip()
    elif arguments.dry_run:
        world_size = arguments.world_size or int(os.environ.get("WORLD_SIZE", 1))
        output = _plan(resolve(config), world_size, as_json=arguments.json)
    else:
        resolve(config)  # mistakes show before torch is imported
        output = _train(config, as_json=arguments.json)
    if is_first_process():
        print(output)


def _plan(config: TrainConfig, world_size: int, *, as_json: bool) -> str:
    from clipmill.run.plan import format_summary, plan_alone

    plan = plan_alone(config, world_size)
    return json.dumps(plan.as_json()) if as_json else "\n".join(format_summary(plan.summary()))


def _train(config: TrainConfig, *, as_json: bool) -> str:
    from clipmill.run.trainer import train

    result = train(config)
    return json.dumps(vars(result) | {"finished": result.finished}, default=str) if as_json else str(result.folder)
