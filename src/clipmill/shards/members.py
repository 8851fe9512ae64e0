"""Which samples have the members that a job needs."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

from clipmill.errors import InputError, Problem, listing
from clipmill.shards.index import MAX_MEMBER_BYTES
from clipmill.shards.layouts import Layout
from clipmill.terminal import log


def split_extensions(text: str) -> tuple[str, ...]:
    """Read `jpg;png`. The extensions of several sources, joined by `::`, are taken together."""
    return tuple(part.strip().lstrip(".").lower() for part in re.split("[,;]|::", text) if part.strip())


@dataclass(frozen=True)
class NeededMembers:
    """A sample needs one of the `image` extensions, and one of the `target` ones (a caption or a label)."""

    image: tuple[str, ...]
    target: tuple[str, ...]
    cure: str = "Map the members with --image-key, --text-key or --json-text-key"

    def are_in(self, layout: Layout) -> bool:
        return all(any(name in layout.extensions for name in names) for names in (self.image, self.target))

    def can_use(self, layout: Layout) -> bool:
        filled_target = any(name in layout.extensions and name not in layout.blank for name in self.target)
        return filled_target and self.are_in(layout) and not layout.too_large

    def problem_with(self, shard: str, layout: Layout) -> Problem | None:
        """Why the samples of this layout are left out, if they are."""
        others = f" and {layout.count - 1:,} more there" if layout.count > 1 else ""
        where = f"{layout.first_key} in {shard}{others}"
        if layout.too_large:
            return too_large(shard, layout)
        if not self.are_in(layout):
            return Problem("unpaired", where, f"has {_dotted(layout.extensions, ' ')}, and needs {self._expected}")
        return None if self.can_use(layout) else Problem("empty text", where, f"{_dotted(self.target)} is empty")

    def check(self, layouts: Iterable[tuple[str, Layout]], max_fraction: float) -> None:
        """Report the samples that will be left out, and refuse the data if they are too many."""
        total = blank = 0
        unmatched: dict[tuple[str, ...], tuple[int, str]] = {}
        for shard, layout in layouts:
            total += layout.count
            if layout.too_large:
                log.warning(f"{too_large(shard, layout).describe()}, and is left out.")
            elif not self.are_in(layout):
                count, example = unmatched.get(layout.extensions, (0, f"{layout.first_key} in {shard}"))
                unmatched[layout.extensions] = count + layout.count, example
            elif not self.can_use(layout):
                blank += layout.count
        if lacking := sum(count for count, _ in unmatched.values()):
            commonest = sorted(unmatched.items(), key=lambda item: -item[1][0])
            found = [f"{n:,} with {_dotted(names, ' ')}, such as {example}" for names, (n, example) in commonest]
            message = f"{lacking:,} of {total:,} samples lack {self._expected}. Found:{listing(found, 5)}"
            if self._are_split_among(unmatched):
                message += (
                    "\nThe members of a sample do not seem to be next to each other in the tar. `clipmill pack` "
                    "reads such a tar."
                )
            if lacking == total:
                raise InputError(f"{message}\n{self.cure}.")
            if lacking > max_fraction * total:
                raise InputError(f"{message}\n{self.cure}, or raise --max-damaged-fraction to leave them out.")
            log.warning(f"{message}\nThey are left out.")
        if blank:
            log.warning(f"{blank:,} of {total:,} samples have an empty {_dotted(self.target)}, and are left out.")

    def _are_split_among(self, extensions: Iterable[tuple[str, ...]]) -> bool:
        present = {name for names in extensions for name in names}
        return not present.isdisjoint(self.image) and not present.isdisjoint(self.target)

    @property
    def _expected(self) -> str:
        image, target = _dotted(self.image), _dotted(self.target)
        return image if target == image else f"{image} beside {target}"


def too_large(shard: str, layout: Layout) -> Problem:
    return Problem("too large", f"{layout.first_key} in {shard}", f"it has a member over {MAX_MEMBER_BYTES >> 20} MiB")


def _dotted(extensions: tuple[str, ...], separator: str = "/") -> str:
    return separator.join(f".{extension}" if extension else "(no extension)" for extension in extensions)
