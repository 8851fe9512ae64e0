"""Adding loose files to a `FileList`: images beside their captions, or images in a folder for each class."""

import itertools
import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from contextlib import suppress

from clipmill.errors import DamagedSampleError, InputError
from clipmill.options.data import DataOptions
from clipmill.shards.members import split_extensions
from clipmill.shards.patterns import is_shard_name
from clipmill.sources.captions import MAX_CAPTION_CHARACTERS, TEXT_MEMBER, Captions, as_list, non_empty_texts
from clipmill.sources.class_folders import Folders, class_of_each, shared_levels
from clipmill.sources.columns import USUAL_NAMES, plain
from clipmill.sources.file_list import RARE_EXTENSIONS, STRAY, Blob, FileList, is_image_name
from clipmill.sources.splits import SplitChooser, is_split_name, standard_name
from clipmill.sources.structured import parse_json
from clipmill.terminal import track
from clipmill.text_files import decode_caption

_MAX_JSON_BYTES = 1 << 24
# Pictures all the same, which count as lost.
_UNREADABLE = ("jxl", "psd", "svg", "eps", "tga", "exr", "dcm", "dng", "cr2", "cr3", "nef", "arw", "raf", "orf", "rw2")


def list_images(found: Iterable[tuple[str, Blob | None]], root: str, listing: FileList, options: DataOptions) -> None:
    """`root` is put before the files' names in messages."""
    files: dict[str, Blob] = {}
    for name, blob in found:
        if blob is None or name in files:
            reason = "a later member has its name" if blob else "it is a broken link, or not a file"
            listing.reject(os.path.join(root, name), reason, "rejected" if is_image_name(name) else STRAY)
        if blob:
            files[name] = blob
    own_extensions = split_extensions(options.image_key)
    pictures = {name for name in files if is_image_name(name) or _extension(name) in (*own_extensions, *_UNREADABLE)}
    is_rare = {name: _extension(name) in {*RARE_EXTENSIONS, *_UNREADABLE} - {*own_extensions} for name in pictures}
    converted = {os.path.splitext(name)[0] for name in pictures if not is_rare[name]}
    images = sorted(name for name in pictures if not is_rare[name] or os.path.splitext(name)[0] not in converted)
    unreadable = {name for name in images if is_rare[name] and _extension(name) in _UNREADABLE}
    images = [name for name in images if name not in unreadable]
    by_class = listing.needs_labels or bool(listing.templates)
    reads_captions = listing.needs_text and not listing.needs_labels
    if unreadable and images and reads_captions and not by_class:  # without a caption, such as a logo, it is no sample
        described = set(map(_base_stem, files.keys() - pictures))
        unreadable = {name for name in unreadable if _base_stem(name) in described}
    for name in sorted(unreadable):
        listing.reject(os.path.join(root, name), f"clipmill cannot read .{_extension(name)}; convert it to JPEG or PNG")
    if not images:
        if unreadable:
            listing.check(0)
        raise InputError(f"There are no images in {listing.origin}, and no tar shards.")
    if reads_captions and len(listing.templates) < len(options.caption_template):
        raise InputError(f"{listing.origin} has no columns for --caption-template. Use only {{c}}, the class.")
    sidecars = _Sidecars(files, images, options)
    paths = _of_chosen_splits({name: _folders(name) for name in images}, listing, options, by_class)
    labels = class_of_each(paths, listing.origin, options.leaf_classes) if by_class else {}

    for name in track(paths, "reading captions", len(paths)):
        try:
            captions, extras = sidecars.describe(name) if reads_captions else ([], {})
            if not listing.needs_text:
                extras = sidecars.uid_field(name)
            listing.add(os.path.join(root, name), name, files[name], captions, labels.get(name) or None, extras)
        except DamagedSampleError as error:
            listing.reject(os.path.join(root, name), str(error))
    if reads_captions and not by_class and not sidecars.found_a_caption:
        raise InputError(
            f"No image in {listing.origin} has a .{sidecars.text_extensions[0]} file of its name. If its folders "
            "are classes, pass --caption-template 'a photo of a {c}'; if a table has the captions, give that instead."
        )
    passed_over = {os.path.dirname(name) for name in images if name not in paths}
    for name in sorted(files.keys() - set(images) - unreadable - sidecars.used):
        if os.path.dirname(name) not in passed_over:
            listing.reject(os.path.join(root, name), "it is neither an image nor the caption of one", STRAY)


def _of_chosen_splits(paths: Folders, listing: FileList, options: DataOptions, by_class: bool) -> Folders:
    splits, level = SplitChooser(listing.origin, options.split, listing.is_for_evaluation), shared_levels(paths)
    tops = {name: standard_name("".join(folders[level : level + 1])) for name, folders in paths.items()}
    if not all(map(is_split_name, set(tops.values()))):
        splits.report_none()
        return paths
    if by_class and not options.split:  # such classes are refused
        return {name: folders[: level + 1] for name, folders in paths.items()}
    kept = {name: folders[:level] + folders[level + 1 :] for name, folders in paths.items() if splits.keeps(tops[name])}
    splits.report()
    return kept


def _extension(name: str) -> str:
    return name.lower().rpartition(".")[2]


def _base_stem(name: str) -> str:
    """The same for `a.svg`, `a.txt` and `captions/a.svg.txt`."""
    return os.path.basename(name).lower().partition(".")[0]


def _folders(name: str) -> list[str]:
    """A tar counts as a folder only if it has none inside."""
    folders = name.split("/")[:-1]
    inner = list(itertools.takewhile(lambda part: not is_shard_name(part), reversed(folders)))[::-1]
    return inner or [re.sub(r"\.t(ar.*|gz)$", "", part) for part in folders[-1:]]


class _Sidecars:
    """Finds `a.txt` or `a.jpg.txt` beside `a.jpg`; or in a folder without images, if no other is named `a`."""

    def __init__(self, files: dict[str, Blob], images: list[str], options: DataOptions) -> None:
        self.text_extensions = (*split_extensions(options.text_key), "txt", "caption")
        self.used: set[str] = set()
        self.found_a_caption = False
        self._files = files
        self._fields = Captions.from_options(options).json_fields
        self._by_lower_case = {name.lower(): name for name in files}
        self._by_base_name = defaultdict(list)
        # Beside a template, text elsewhere is more likely a detector's labels than a caption.
        with_images = {os.path.dirname(name) for name in images}
        for name in files:
            if not options.caption_template and os.path.dirname(name) not in with_images:
                self._by_base_name[os.path.basename(name).lower()].append(name)
        self._images_named = Counter(os.path.splitext(os.path.basename(name))[0].lower() for name in images)

    def describe(self, image: str) -> tuple[list[str], dict[str, object]]:
        text_name, extras = self._find(image, self.text_extensions), self._json_of(image)
        if text_name and TEXT_MEMBER in self._fields and TEXT_MEMBER not in extras:
            extras[TEXT_MEMBER] = self._read(text_name, 4 * MAX_CAPTION_CHARACTERS)
        if text_name and not self._fields:
            captions = [self._read(text_name, 4 * MAX_CAPTION_CHARACTERS)]
        else:
            names = self._fields or [name for name in extras if plain(name) in USUAL_NAMES["caption"]]
            captions = next(filter(None, (non_empty_texts(as_list(extras.get(name))) for name in names)), [])
        self.found_a_caption |= bool(captions)
        return captions, extras

    def uid_field(self, image: str) -> dict[str, object]:
        """So that a picture has the same uid whether or not its caption is read."""
        with suppress(DamagedSampleError):
            return {name: value for name, value in self._json_of(image).items() if name == "uid"}
        return {}

    def _json_of(self, image: str) -> dict[str, object]:
        name = self._find(image, ("json",))
        try:
            fields = parse_json(self._read(name, _MAX_JSON_BYTES)) if name else {}
        except (ValueError, RecursionError):
            fields = None
        if not isinstance(fields, dict):
            raise DamagedSampleError(f"{name} is not a JSON object")
        return fields

    def _find(self, image: str, extensions: tuple[str, ...]) -> str | None:
        stem = os.path.splitext(image)[0]
        beside = [f"{start}.{extension}" for extension in extensions for start in (image, stem)]
        found = [name if name in self._files else self._by_lower_case.get(name.lower()) for name in beside]
        if self._images_named[os.path.basename(stem).lower()] == 1:
            elsewhere = (self._by_base_name.get(os.path.basename(name).lower(), ()) for name in beside)
            found += [names[0] for names in elsewhere if len(names) == 1]
        name = next(filter(None, found), None)
        if name:
            self.used.add(name)
        return name

    def _read(self, name: str, limit: int) -> str:
        if self._files[name].size > limit:
            raise DamagedSampleError(f"{name} is over {limit:,} bytes")
        try:
            return decode_caption(self._files[name].read())
        except UnicodeDecodeError:
            raise DamagedSampleError(f"{name} is not UTF-8 text") from None
