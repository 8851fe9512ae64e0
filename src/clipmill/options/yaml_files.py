"""YAML files of options: the users', the run folder's and the ones that ship with the package."""

import re
from collections.abc import Hashable
from pathlib import Path
from typing import Any, ClassVar

import yaml

from clipmill.errors import InputError, first_line
from clipmill.options.common import CommonOptions
from clipmill.options.execution import LaunchOptions
from clipmill.text_files import decode_text

FORMAT_VERSION = 1
MAX_FILE_BYTES = 1 << 20


class _TextLoader(yaml.SafeLoader):
    """Leaves scalars as text for the schema to read: YAML's own guesses make `007` a 7 and `no` a False."""

    yaml_implicit_resolvers: ClassVar[dict[str | None, list[tuple[str, re.Pattern[str]]]]] = {  # type: ignore[misc]
        start: [(tag, pattern) for tag, pattern in resolvers if tag.endswith((":null", ":merge"))]
        for start, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, object]:
        seen = set()
        for key, _ in node.value:
            name = str(key.value).replace("-", "_")
            if name in seen:
                raise yaml.MarkedYAMLError(problem=f"{key.value} is given twice", problem_mark=key.start_mark)
            seen.add(name)
        return super().construct_mapping(node, deep)


def read_options(path: str | Path) -> dict[str, Any]:
    try:
        with open(path, "rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
        if len(data) > MAX_FILE_BYTES:
            raise InputError(f"{path} is over 1 MiB, too large for a file of options.")
        text = decode_text(data)
        options = yaml.load(text, _TextLoader) or {}
    except OSError as error:
        raise InputError(f"Cannot read the options in {path}: {error.strerror}.") from None
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        unwanted = "no-break spaces" if "\N{NO-BREAK SPACE}" in text else "tabs"
        cure = f"Write one `option: value` a line, without {unwanted}"
        raise InputError(f"{path}{line}: {error.problem}. {cure}.") from None
    except (yaml.YAMLError, UnicodeDecodeError, RecursionError) as error:
        raise InputError(f"{path} is not YAML text ({first_line(error)}). Save it as UTF-8.") from None
    if not isinstance(options, dict):
        raise InputError(f"{path} must hold `option: value` lines.")
    if options.pop("format_version", str(FORMAT_VERSION)) != str(FORMAT_VERSION):
        raise InputError(f"{path} was written by a newer clipmill. Upgrade to read it.")
    return options


def to_yaml(config: CommonOptions, *, with_launch_options: bool = False) -> str:
    left_out = set() if with_launch_options else set(LaunchOptions.model_fields)
    if config.max_steps or config.total_samples:
        left_out.add("epochs")
    options = {"format_version": FORMAT_VERSION, **config.model_dump(mode="json", exclude=left_out)}
    return yaml.safe_dump(options, sort_keys=False, width=1000)


def shipped_config(name: str) -> Path:
    """A file of `scale_configs/`, which is inside an installed package and beside `src/` in a checkout."""
    package = Path(__file__).parents[1]
    installed = package / "scale_configs" / name
    return installed if installed.exists() else package.parents[1] / "scale_configs" / name
