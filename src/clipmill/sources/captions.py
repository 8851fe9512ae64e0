"""Choosing a record's caption."""

import ast
import contextlib
import json
import random
import re
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from clipmill.errors import DamagedSampleError
from clipmill.options.data import DataOptions
from clipmill.seeds import derive_seed
from clipmill.shards.members import NeededMembers, split_extensions
from clipmill.shards.samples import with_members
from clipmill.sources.records import Record
from clipmill.sources.uids import ADDED
from clipmill.text_files import decode_caption

MAX_CAPTION_CHARACTERS = 100_000
TEXT_MEMBER = "txt"  # as a key of --json-text-key
_QUOTED = re.compile(r'"(?:[^"\\]|\\.)*"' + r"|'(?:[^'\\]|\\.)*'", re.DOTALL)
NEW_CAPTIONS = f"{ADDED}new captions"  # from a caption table
_OWN_KEYS = f"{ADDED}caption keys"


class UncaptionedError(DamagedSampleError):
    """A sample has none, but is otherwise sound."""


@dataclass(frozen=True)
class Captions:
    members: NeededMembers
    json_fields: tuple[str, ...] = ()
    field_weights: tuple[float, ...] = ()
    per_line: bool = False
    new_probability: float = 0  # of a caption from a table, for a record that also has its own

    @classmethod
    def from_options(cls, options: DataOptions) -> Self:
        fields = tuple(filter(None, map(str.strip, (options.json_text_key or "").partition("::")[0].split(";"))))
        text_key = options.text_key
        if fields:
            text_key = f"json;{text_key}" if TEXT_MEMBER in fields else "json"
        members = NeededMembers(split_extensions(options.image_key), split_extensions(text_key))
        return cls(
            members, fields, options.json_text_key_probs or (), options.caption_per_line, options.caption_table_prob
        )

    def as_members(self) -> dict[str, bytes]:
        """A record with these has its caption where this says, whichever `Captions` reads it."""
        return {_OWN_KEYS: json.dumps([self.members.target, self.json_fields]).encode()}

    def are_in(self, record: Record) -> bool:
        """Whether it has any of its own."""
        with contextlib.suppress(DamagedSampleError):
            return bool(self._own(record, 0))
        return False

    def choose(self, record: Record, seed: int) -> str:
        """One caption; where the record has several, the seed decides."""
        takes_new = NEW_CAPTIONS in record.members and (
            draws_new_caption(self.new_probability, seed) or not self.are_in(record)
        )
        caption = one_of(json.loads(record.members[NEW_CAPTIONS]) if takes_new else self._own(record, seed), seed)
        if len(caption) > MAX_CAPTION_CHARACTERS:
            raise DamagedSampleError(f"the caption is over {MAX_CAPTION_CHARACTERS:,} characters")
        return caption

    def all_of(self, record: Record, seed: int = 0) -> list[str]:
        """Those that can be drawn, its own first. The seed decides only between weighted JSON fields."""
        if NEW_CAPTIONS not in record.members:
            return self._own(record, seed)
        own = self._own(record, seed) if self.new_probability < 1 and self.are_in(record) else []
        return own + json.loads(record.members[NEW_CAPTIONS]) if self.new_probability or not own else own

    def _own(self, record: Record, seed: int) -> list[str]:
        own = self
        if _OWN_KEYS in record.members:
            target, fields = map(tuple, json.loads(record.members[_OWN_KEYS]))
            own = replace(self, members=replace(self.members, target=target), json_fields=fields)
        captions = own._from_json(record, seed) if own.json_fields else own._from_text(record)
        if not captions:
            raise UncaptionedError("the caption is empty")
        return captions

    def keys_in(self, record: Record) -> set[str]:
        """What `--json-text-key` could name."""
        keys: set[str] = set()
        with contextlib.suppress(DamagedSampleError):
            keys |= json_fields(record.members).keys()
        if any(name in record.members for name in (*self.members.target, "txt") if name != "json"):
            keys.add(TEXT_MEMBER)
        return keys

    def _from_text(self, record: Record) -> list[str]:
        members = record.members
        names = [name for name in (*self.members.target, "txt") if name != "json" or not self.json_fields]
        extension = next((name for name in names if members.get(name, b"").strip()), None)
        try:
            text = decode_caption(members[extension]) if extension else ""
        except UnicodeDecodeError:
            raise DamagedSampleError(f"the .{extension} member is not UTF-8 text") from None
        captions = non_empty_texts(text.splitlines() if self.per_line else text.replace("\r\n", "\n"))
        # `pack` gives other loaders the first caption, and keeps all of them in the JSON.
        if b'"captions"' in members.get("json", b""):
            with contextlib.suppress(DamagedSampleError):
                listed = non_empty_texts(json_fields(members).get("captions"))
                return listed if listed[:1] == captions else captions
        return captions

    def _from_json(self, record: Record, seed: int) -> list[str]:
        fields = json_fields(record.members, numbers_as_text=True)  # a caption 1.50 stays as it is
        texts = {name: non_empty_texts(as_list(fields.get(name))) for name in self.json_fields}
        if TEXT_MEMBER in texts and TEXT_MEMBER not in fields:
            texts[TEXT_MEMBER] = self._from_text(record)
        filled = {name: captions for name, captions in texts.items() if captions}
        if not filled:
            wanted, present = ";".join(self.json_fields), ", ".join(list(fields)[:20])
            raise UncaptionedError(f"no text under --json-text-key {wanted}; the fields are {present}")
        weight_of = dict(zip(self.json_fields, self.field_weights, strict=False))
        weights = [weight_of.get(name, 0) for name in filled]
        choices = list(filled.values())
        return random.Random(derive_seed(seed, "field")).choices(choices, weights)[0] if any(weights) else choices[0]


def with_new_captions(record: Record, captions: Sequence[str]) -> Record:
    if not captions:
        return record
    return record._replace(members=with_members(record.members, {NEW_CAPTIONS: json.dumps(captions).encode()}))


def draws_new_caption(probability: float, seed: int) -> bool:
    return derive_seed(seed, "new caption") < probability * 2**63


def one_of(captions: Sequence[str], seed: int) -> str:
    return captions[derive_seed(seed, "caption") % len(captions)]


def json_fields(members: Mapping[str, bytes], *, numbers_as_text: bool = False) -> dict[str, Any]:
    number = str if numbers_as_text else None
    try:
        text = decode_caption(members.get("json", b"{}"))
        fields = json.loads(text, strict=False, parse_int=number, parse_float=number)
    except (ValueError, RecursionError):
        fields = None
    if not isinstance(fields, dict):
        raise DamagedSampleError("the .json member is not a JSON object")
    return fields


def non_empty_texts(value: object) -> list[str]:
    items = value if isinstance(value, list) else [value]
    # JSON can spell half of a surrogate pair, which tokenizers cannot encode.
    return [item.strip().encode(errors="replace").decode() for item in items if isinstance(item, str) and item.strip()]


def as_list(value: object) -> object:
    """The list that a text spells, as JSON, Python or NumPy writes one of texts or objects. Anything else stays."""
    text = value.strip() if isinstance(value, str) else ""
    if not (text.endswith("]") and re.match(r"""\[\s*["'{\]]""", text)) or len(text) > 10 * MAX_CAPTION_CHARACTERS:
        return value
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads(text, strict=False)
    # NumPy writes no commas, and Python would then join the texts into one.
    text = _QUOTED.sub(lambda match: f"{match[0]}\0", text)
    text = re.sub(r"""\0(?=\s+["'])""", ",", text).replace("\0", "")
    with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        with warnings.catch_warnings(action="ignore"):  # of backslashes that escape nothing
            parsed = ast.literal_eval(text)
        return parsed if isinstance(parsed, list) else value
    return value
