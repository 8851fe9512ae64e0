"""Captions that are made of a class name and a table's columns, such as `{title}, {brand}`."""

import re
from collections.abc import Mapping

CLASS = "c"
_FIELD = re.compile(r"\{([^{}]*)\}")


def fields_of(template: str) -> list[str]:
    return [name.strip() or CLASS for name in _FIELD.findall(template)]


def columns_of(template: str) -> list[str]:
    return [name for name in fields_of(template) if name != CLASS]


def fill(template: str, values: Mapping[str, str]) -> str:
    """An empty field goes with the words or brackets that join it to the rest. If all are empty, so is the text."""
    texts = [values[name] for name in fields_of(template)]
    literals = _FIELD.split(template)[::2]
    if not any(texts):
        return ""
    for place, text in enumerate(texts):
        if not text and literals[place][-1:] + literals[place + 1][:1] in ("()", "[]", '""', "''"):
            literals[place], literals[place + 1] = literals[place][:-1].rstrip(), literals[place + 1][1:]
    filled = [place for place, text in enumerate(texts) if text]
    rest = "".join(literals[place] + texts[place] for place in filled[1:])
    return literals[0] + texts[filled[0]] + rest + literals[-1]
