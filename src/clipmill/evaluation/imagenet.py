"""ImageNet's classes under open_clip's names and prompts, however a copy of the data names them."""

import re
from dataclasses import replace

from open_clip import IMAGENET_CLASSNAMES, OPENAI_IMAGENET_TEMPLATES
from timm.data import ImageNetInfo

from clipmill.errors import InputError
from clipmill.evaluation.zeroshot import ZeroShotTask
from clipmill.options.evaluation import TaskOptions
from clipmill.sources.labelled_images import open_labelled
from clipmill.sources.records import Team
from clipmill.terminal import log


def open_imagenet(path: str, config: TaskOptions, team: Team) -> ZeroShotTask:
    data = open_labelled(path, config, team, assumed_names=IMAGENET_CLASSNAMES)
    renumbering = _imagenet_classes(data.class_names, path)
    if len(set(renumbering)) < len(IMAGENET_CLASSNAMES):
        log.warning(
            f"{path} has {len(set(renumbering))} of ImageNet's 1,000 classes, so its scores are not comparable "
            f"with published ones. Images are ranked against all 1,000; {data.class_names[-1]!r} is read as "
            f"{IMAGENET_CLASSNAMES[renumbering[-1]]!r}."
        )
    templates = [template("{c}") for template in OPENAI_IMAGENET_TEMPLATES]
    names = list(IMAGENET_CLASSNAMES)
    return ZeroShotTask(replace(data, class_names=names, templates=templates, renumbering=renumbering))


def _imagenet_classes(names: list[str], path: str) -> list[int]:
    """By what each name says, never by its place among the folders."""
    count = len(IMAGENET_CLASSNAMES)
    # Other lists in ImageNet's order word some of the names differently.
    alike = sum(name.casefold() == own.casefold() for name, own in zip(names, IMAGENET_CLASSNAMES, strict=False))
    if len(names) == count and 2 * alike > count:
        return list(range(count))
    known = {wnid: number for number, wnid in enumerate(ImageNetInfo().label_names())}
    known |= {str(number): number for number in range(count)}
    spellings = {name: re.sub(r"^0+(?=\d)|(?<=^n\d{8})\W.*", "", name) for name in names}
    if unknown := [name for name, spelling in spellings.items() if spelling not in known]:
        raise InputError(
            f"{len(unknown):,} of the classes in {path}, such as {unknown[0]!r}, are not ImageNet's. Name them by "
            "WordNet id (n01440764) or by number (0 to 999). To prompt with their own names, give the data to "
            "--zeroshot-data, or to `eval --data`."
        )
    return [known[spellings[name]] for name in names]
