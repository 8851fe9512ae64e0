"""All checks, in order."""

import secrets
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path

import torch

from clipmill.checkpoint.discovery import ALONE
from clipmill.config.layers import merge_layers
from clipmill.config.phases import phase_configs
from clipmill.config.resolve import resolve, with_name
from clipmill.config.scales import with_scale
from clipmill.config.train_config import TrainConfig
from clipmill.distributed import World, choose_device, join_world
from clipmill.distributed_env import rank_from_env
from clipmill.errors import ClipmillError, InputError, first_line
from clipmill.options.yaml_files import shipped_config
from clipmill.recipes.lookup import find_recipe
from clipmill.run.doctor import machine
from clipmill.run.doctor.examiner import Examiner
from clipmill.run.doctor.results import Check, DoctorResult, Finding
from clipmill.run.doctor.storage import DATA_CURE, FOLDER_CURE, FolderProbe, check_data
from clipmill.run.doctor.trial import LOADER_CURE, UPDATE_CURE, Trial
from clipmill.run.folder import RunFolder
from clipmill.run.parent import completed, find_outset

_ON_THE_CPU = {"device": "cpu", "dist_backend": None}
_USUAL_SECONDS = 120  # for each check, unless --rank-timeout is given


class _HungError(Exception):
    """Leaves a world without waiting for its process groups."""


def check_up(config: TrainConfig, on_result: Callable[[DoctorResult], object] | None) -> DoctorResult:
    """Every rank calls this. `clipmill.doctor` describes the arguments."""
    given = with_stand_ins(config)
    seconds = given.rank_timeout if "rank_timeout" in given.model_fields_set else _USUAL_SECONDS
    config = _of_the_first_phase(given)

    # The ranks first meet without their GPUs, so that one which lacks its own can still tell the others.
    with _joined(config.model_copy(update=_ON_THE_CPU), seconds) as (examiner, obstacle):
        devices = _check_devices(examiner, config, seconds)
    usable = config.model_copy(update=_ON_THE_CPU) if devices.status == "failed" else config
    with _joined(usable, seconds, obstacle) as (examiner, obstacle):
        result = DoctorResult([devices, *_other_checks(examiner, usable, seconds, devices, obstacle)])
        if on_result and examiner.world.is_main:
            on_result(result)
        examiner.wait_for_all()
    return result


def with_stand_ins(config: TrainConfig) -> TrainConfig:
    """For the data and the model, if the options name neither."""
    config = with_scale(config)
    if config.train_data or config.phases or config.continue_from:
        return config
    stand_ins = {"dataset_type": "synthetic"}
    if config.model_fields_set.isdisjoint(("model", "vision_model", "pretrained")):
        stand_ins |= {"model": f"local-dir:{shipped_config('demo')}"}
    return merge_layers(("", config.model_dump(include=config.model_fields_set - {"train_data"})), ("", stand_ins))


def _of_the_first_phase(config: TrainConfig) -> TrainConfig:
    if config.continue_from:
        config = with_name(config)
        config = completed(config, find_outset(config, RunFolder.of(config), None, ALONE)[0].parent)
    else:
        config = resolve(config, find_recipe(config).options)
    return phase_configs(config, find_recipe(config).options)[0]


@contextmanager
def _joined(config: TrainConfig, seconds: float, obstacle: str | None = None) -> Iterator[tuple[Examiner, str | None]]:
    """With the other ranks, or else alone, with the reason why they could not meet."""
    with suppress(_HungError), ExitStack() as stack:
        if not obstacle:
            try:
                world = stack.enter_context(
                    join_world(config.device, config.dist_backend, config.no_set_device_rank, seconds)
                )
            except InputError:
                raise
            except (ClipmillError, RuntimeError) as error:
                obstacle = first_line(error) if isinstance(error, RuntimeError) else str(error)
        if obstacle:
            world = World(_own_device(config))
        examiner = Examiner(world)
        yield examiner, obstacle
        if examiner.has_hung:
            raise _HungError


def _own_device(config: TrainConfig) -> torch.device:
    place = rank_from_env()
    return choose_device(config.device, place.local_rank if place and not config.no_set_device_rank else 0)


def _check_devices(examiner: Examiner, config: TrainConfig, seconds: float) -> Check:
    own: list[machine.Identity] = []

    def check() -> Finding:
        own.append(machine.identity_of(device := _own_device(config)))
        return machine.check_device(device, config)

    alone = examiner.run("devices", check, machine.DEVICE_CURE, seconds)
    if alone.status == "failed":
        return alone
    identities = examiner.world.gather(own[0])
    conflicts = examiner.world.gather(machine.compare_devices(identities, examiner.world.rank, config.dist_backend))
    return examiner.combine("devices", conflicts, "") if any(conflicts) else alone


def _other_checks(
    examiner: Examiner, config: TrainConfig, seconds: float, devices: Check, obstacle: str | None
) -> Iterator[Check]:
    world, ranks_on_node = examiner.world, examiner.ranks_on_node
    token = world.on_main(lambda: secrets.token_hex(8))
    scratch = Path(tempfile.gettempdir(), f"clipmill-doctor-{token}")  # which the ranks of a node share
    trial, probe = Trial(config, scratch), FolderProbe(RunFolder.of(config), token, world.rank)

    def on_each_node(name: str, check: Callable[[], Finding], cure: str) -> Check:
        return examiner.run(name, lambda: check() if examiner.is_first_on_node else None, cure, seconds)

    def check_loader() -> Finding:
        scratch.mkdir(0o700, exist_ok=True)
        return trial.check_loader(world, ranks_on_node)

    def check_shared_memory() -> Finding:
        on_their_way = trial.sizes.micro_batches + 2 * config.workers if config.workers else 0
        return machine.check_shared_memory(ranks_on_node * on_their_way * trial.sizes.micro_batch)

    def check_open_files() -> Finding:
        return machine.check_open_files(world.size, config.workers)

    try:
        yield on_each_node("data", lambda: check_data(config), DATA_CURE)
        yield (loader := on_each_node("loader", check_loader, LOADER_CURE))
        yield on_each_node("shared memory", check_shared_memory, machine.SHARED_MEMORY_CURE)
        yield examiner.run("open files", check_open_files, machine.OPEN_FILES_CURE, seconds)

        folder = on_each_node("run folder", probe.write, FOLDER_CURE)
        if folder.status == "ok":
            folder = on_each_node("run folder", lambda: probe.read(trial.sizes.checkpoint), FOLDER_CURE)
        removal = on_each_node("run folder", probe.remove, FOLDER_CURE)
        yield removal if folder.status == "ok" and removal.status == "failed" else folder

        collectives = examiner.run(
            "collectives", lambda: machine.check_collectives(world), machine.NETWORK_CURE, seconds, is_collective=True
        )
        if obstacle:
            collectives = replace(collectives, status="failed", finding=obstacle, cure=machine.NETWORK_CURE)
        yield collectives

        if failed := [check.name for check in (devices, loader, collectives) if check.status == "failed"]:
            yield Check("update", "skipped", f"it needs the {' and the '.join(failed)}")
        else:  # compiling may take minutes
            yield examiner.run(
                "update", lambda: trial.check_update(world), UPDATE_CURE, config.rank_timeout, is_collective=True
            )
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
