"""DataComp's list of tasks, and the averages that it reports."""

from collections.abc import Mapping
from statistics import fmean
from typing import NamedTuple

import yaml

from clipmill.errors import InputError, first_line
from clipmill.storage.urls import place_of
from clipmill.text_files import decode_text

_SHIFTS, _VTAB, _RETRIEVAL = "ImageNet dist. shifts", "VTAB", "Retrieval"
_PER_CLASS = "mean_per_class_recall"
FACES = ("fairness/fairface", "fairness/utkface")


class Entry(NamedTuple):
    key: str
    name: str
    group: str | None = None  # the average that it is in, beside the overall one
    main_metric: str | None = None  # by default, the usual one for its kind of data


DATACOMP = (
    Entry("vtab/caltech101", "Caltech-101", _VTAB, _PER_CLASS),
    Entry("cifar10", "CIFAR-10"),
    Entry("vtab/cifar100", "CIFAR-100", _VTAB),
    Entry("vtab/clevr_count_all", "CLEVR Counts", _VTAB),
    Entry("vtab/clevr_closest_object_distance", "CLEVR Distance", _VTAB),
    Entry("country211", "Country211"),
    Entry("vtab/dtd", "Describable Textures", _VTAB),
    Entry("vtab/eurosat", "EuroSAT", _VTAB),
    Entry("fgvc_aircraft", "FGVC Aircraft", None, _PER_CLASS),
    Entry("food101", "Food-101"),
    Entry("gtsrb", "GTSRB"),
    Entry("imagenet1k", "ImageNet 1k", "ImageNet"),
    Entry("imagenet_sketch", "ImageNet Sketch", _SHIFTS),
    Entry("imagenetv2", "ImageNet v2", _SHIFTS),
    Entry("imagenet-a", "ImageNet-A", _SHIFTS),
    Entry("imagenet-o", "ImageNet-O", _SHIFTS),
    Entry("imagenet-r", "ImageNet-R", _SHIFTS),
    Entry("vtab/kitti_closest_vehicle_distance", "KITTI Vehicle Distance", _VTAB),
    Entry("mnist", "MNIST"),
    Entry("objectnet", "ObjectNet", _SHIFTS),
    Entry("vtab/flowers", "Oxford Flowers-102", _VTAB, _PER_CLASS),
    Entry("vtab/pets", "Oxford-IIIT Pet", _VTAB, _PER_CLASS),
    Entry("voc2007", "Pascal VOC 2007"),
    Entry("vtab/pcam", "PatchCamelyon", _VTAB),
    Entry("renderedsst2", "Rendered SST2"),
    Entry("vtab/resisc45", "RESISC45", _VTAB),
    Entry("cars", "Stanford Cars"),
    Entry("stl10", "STL-10"),
    Entry("sun397", "SUN397", _VTAB),
    Entry("vtab/svhn", "SVHN", _VTAB),
    Entry("retrieval/flickr_1k_test_image_text_retrieval", "Flickr", _RETRIEVAL),
    Entry("retrieval/mscoco_2014_5k_test_image_text_retrieval", "MSCOCO", _RETRIEVAL),
    Entry("misc/winogavil", "WinoGAViL", _RETRIEVAL),
    Entry("wilds/iwildcam", "iWildCam", None, "F1-macro_all"),
    Entry("wilds/camelyon17", "Camelyon17"),
    Entry("wilds/fmow", "FMoW", None, "acc_worst_region"),
    Entry("fairness/dollar_street", "Dollar Street", None, "acc_top5_wg"),
    Entry("fairness/geode", "GeoDE", None, "acc_wg"),
    Entry(FACES[0], "FairFace"),
    Entry(FACES[1], "UTKFace"),
)
_BY_KEY = {entry.key: entry for entry in DATACOMP}
_BY_NAME = {entry.name: entry for entry in DATACOMP}


class Average(NamedTuple):
    name: str
    score: float
    tasks: int
    expected: int  # DataComp's number of tasks
    is_complete: bool  # over exactly DataComp's tasks

    def describe(self) -> str:
        caveat = f" (over {self.tasks} task(s), not DataComp's {self.expected}: do not compare it)"
        return f"{self.name}  {self.score:.2%}{'' if self.is_complete else caveat}"


def read_tasklist(path: str) -> list[Entry]:
    """What a task of DataComp's leaves unsaid is as DataComp has it."""
    try:
        text = decode_text(place_of(path).read_bytes())
        document, tasks = yaml.compose(text, yaml.BaseLoader), yaml.load(text, yaml.BaseLoader)
    except OSError as error:
        raise InputError(f"Cannot read the task list {path}: {error.strerror}.") from None
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InputError(f"{path}{line}: {error.problem}. Write it as YAML, without tabs.") from None
    except (yaml.YAMLError, UnicodeDecodeError, RecursionError) as error:
        raise InputError(f"{path} is not YAML text ({first_line(error)}). Save it as UTF-8.") from None
    if document is None or not isinstance(tasks, dict) or not tasks:
        raise InputError(f"{path} must map each task's key, such as `vtab/pets:`, to its `name` and `main_metric`.")
    keys = [node.value for node, _ in document.value]
    if repeated := [key for key in tasks if keys.count(key) > 1]:
        raise InputError(f"{path} lists {repeated[0]} twice. Keep one.")
    return [_entry(key, fields or {}, path) for key, fields in tasks.items()]


def averages(main_metrics: Mapping[Entry, float | None]) -> list[Average]:
    """Plain means. A task that is not DataComp's counts only in the overall one."""
    scored = [(_datacomps(entry.key, entry.name), x) for entry, x in main_metrics.items() if x is not None]
    result = []
    for group in ("ImageNet", _SHIFTS, _VTAB, _RETRIEVAL, None):
        expected = [entry.key for entry in DATACOMP if group in (None, entry.group) and entry.key not in FACES]
        if own := [(entry.key, score) for entry, score in scored if group in (None, entry.group)]:
            is_complete = sorted(key for key, _ in own) == sorted(expected)
            result.append(Average(group or "Average", fmean(x for _, x in own), len(own), len(expected), is_complete))
    return result


def _entry(key: str, fields: object, path: str) -> Entry:
    if not isinstance(fields, dict) or not all(isinstance(fields.get(n, ""), str) for n in ("name", "main_metric")):
        raise InputError(f"In {path}, {key} needs indented `name:` and `main_metric:` lines below it, or nothing.")
    usual = _BY_KEY.get(key, Entry(key, key))
    return Entry(key, fields.get("name") or usual.name, usual.group, fields.get("main_metric") or usual.main_metric)


def _datacomps(key: str, name: str) -> Entry:
    """DataComp goes by name, and has changed a key before."""
    return _BY_KEY.get(key) or _BY_NAME.get(name) or Entry(key, name)
