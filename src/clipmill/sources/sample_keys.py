"""What samples can have in common: their picture, or the value of a column."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Self

import xxhash

from clipmill.errors import DamagedSampleError, InputError, did_you_mean
from clipmill.options.base import flag_of
from clipmill.options.data import DataOptions
from clipmill.seeds import derive_seed
from clipmill.sources.captions import Captions, json_fields
from clipmill.sources.columns import ColumnChooser, plain
from clipmill.sources.records import Record
from clipmill.sources.uids import stored_members


def picture_id(record: Record) -> int:
    """63 bits, equal for pictures that are equal byte for byte."""
    return xxhash.xxh3_64_intdigest(record.image) >> 1


@dataclass(frozen=True)
class SampleKey:
    """A member, a JSON field or a table's column, by name."""

    name: str
    flag: str
    role: str | None  # a table's columns of images, captions and labels are not among a record's fields
    captions: Captions

    @classmethod
    def named(cls, name: str, option: str, options: DataOptions) -> Self:
        roles = ["image", "caption"]
        if "::" not in (options.train_data or ""):  # each source numbers its own classes
            roles.append("label")
        chooser = ColumnChooser(options, needs_labels=False)
        role = next((role for role in roles if plain(name) == role or chooser.candidates(role, [name])), None)
        return cls(name, flag_of(option), role, Captions.from_options(options))

    def value_of(self, record: Record) -> str | None:
        """None if it is missing or empty."""
        if member := record.members.get(self.name.lower(), b"").decode(errors="replace").strip():
            return member
        fields = _fields(record)
        spellings = (name for name in fields if plain(name) == plain(self.name))
        if (name := self.name if self.name in fields else next(spellings, None)) is not None:
            return None if fields[name] is None else str(fields[name]).strip() or None
        if self.role == "image":
            return f"picture {picture_id(record)}"
        if self.role == "caption":
            with suppress(DamagedSampleError):
                return self.captions.all_of(record)[0]
        if self.role == "label" and "cls" in record.members:
            return record.members["cls"].decode(errors="replace").strip()
        return None

    def group_of(self, record: Record) -> int:
        """63 bits. A sample without a value is in a group only with those that show its picture."""
        value = self.value_of(record)
        return picture_id(record) if value is None else derive_seed(value.encode(errors="replace").hex())

    def require_in(self, records: Iterable[Record], data: str) -> None:
        """Stops reading at the first that has a value."""
        names: list[str] = []
        for record in records:
            if self.value_of(record) is not None:
                return
            names = names or ["caption", "image", *_fields(record), *stored_members(record.members)]
        if names:
            others = [name for name in dict.fromkeys(names) if name not in ("json", self.name)][:30]
            raise InputError(
                f"No sample of {data} that was read has a value for {self.flag} {self.name}."
                f"{did_you_mean(self.name, others)} Give one of: {', '.join(others)}."
            )


def _fields(record: Record) -> dict[str, object]:
    with suppress(DamagedSampleError):
        return json_fields(record.members, numbers_as_text=True)  # 7 in JSON is the 7 of a CSV file
    return {}
