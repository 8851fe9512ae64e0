"""A JSON object of groups, each with a section, a folder and its items, whose pictures are named by item id.

    {"group id": {"section": "train", "gender": "female", "outfit": {"item id": "description"}}}

The pictures lie at any depth under `images/<gender>/`.
"""

import json
import os
from collections import Counter, defaultdict
from contextlib import suppress

from clipmill.contracts import Json
from clipmill.errors import InputError, did_you_mean, first_line
from clipmill.recipes.supcon.options import SupconOptions
from clipmill.seeds import derive_seed
from clipmill.shards.index import cache_folder
from clipmill.sources.archives import files_in_folder
from clipmill.sources.file_list import Blob, FileList, is_image_name
from clipmill.sources.structured import parse_json
from clipmill.storage.files import publish_text
from clipmill.storage.urls import Place, is_url, place_of
from clipmill.terminal import log
from clipmill.text_files import open_text

Groups = dict[str, Json]
_USUAL_SECTIONS = ("train", "val", "test")


def read_groups(name: str, config: SupconOptions) -> Groups | None:
    """None if this is another kind of data."""
    path = place_of(name)
    if path.suffix.lower() != ".json" or not path.is_file():
        return None
    try:
        document = parse_json("".join(open_text(path, config.csv_encoding)))
    except (ValueError, RecursionError) as error:
        if "Extra data" in str(error):  # JSON Lines
            return None
        raise InputError(f"{name} is not JSON: {first_line(error)}.") from None
    groups = list(document.values()) if isinstance(document, dict) else []
    if any(isinstance(group, dict) and config.items_field in group for group in groups):
        return document
    if groups and isinstance(groups[0], dict) and any(isinstance(value, dict) for value in groups[0].values()):
        raise InputError(
            f"The groups of {name} have no {config.items_field!r}. Name one of {list(groups[0])} with --items-field."
        )
    return None


def holds_groups(name: str, config: SupconOptions) -> bool:
    with suppress(InputError):  # another reader will say what is wrong
        return read_groups(name, config) is not None
    return False


def has_section(name: str, section: str, config: SupconOptions) -> bool:
    return _plain(section) in _sections_of(read_groups(name, config) or {}, config)


def _sections_of(groups: Groups, config: SupconOptions) -> list[str]:
    found = (group.get(config.section_field) for group in groups.values() if isinstance(group, dict))
    return sorted({_plain(section) for section in found if section is not None})


def list_groups(name: str, groups: Groups, section: str, config: SupconOptions) -> FileList:
    """Groups without a section are in every one, if no group has any."""
    sections = _sections_of(groups, config)
    if sections and _plain(section) not in sections:
        raise InputError(
            f"{name} has no section {section!r}, only {', '.join(sections)}.{did_you_mean(section, sections)}"
        )
    _warn_of_stray_groups(name, groups, section, config)
    root = place_of(config.data_root) if config.data_root else place_of(name).parent
    pictures = _pictures_by_item(root / "images" if (root / "images").is_dir() else root, config.index_cache)
    listing = FileList(name, needs_labels=True)
    for group, fields in groups.items():
        if not isinstance(fields, dict) or not isinstance(fields.get(config.items_field), dict | list):
            listing.reject(f"{name}, group {group}", f"its {config.items_field} is not an object or a list")
        elif not sections or _plain(fields.get(config.section_field)) == _plain(section):
            folder, items = _plain(fields.get(config.folder_field) or ""), fields[config.items_field]
            for item in items:
                where, description = (
                    f"{name}, group {group}, item {item}",
                    items[item] if isinstance(items, dict) else "",
                )
                found = [blob for top, blob in pictures.get(_plain(item), ()) if not folder or top == folder]
                if found:
                    listing.add(where, str(item), Blob(*found[0]), [str(description or "")], str(group), {})
                else:
                    listing.reject(where, f"there is no image named {item} under {root / 'images' / folder}")
    listing.finish()
    return listing


def _warn_of_stray_groups(name: str, groups: Groups, section: str, config: SupconOptions) -> None:
    """A section that is mistyped or missing would leave its group out in silence."""
    found = Counter(_plain(g.get(config.section_field) or "") for g in groups.values() if isinstance(g, dict))
    expected = {_plain(each) for each in (section, config.section, config.val_section, *_USUAL_SECTIONS)}
    stray = [f"{count:,} in {each!r}" for each, count in found.most_common() if each not in expected]
    if stray and set(found) != {""}:
        log.warning(f"{name} has groups in sections that are not used: {', '.join(stray[:5])}. Check the spelling.")


def _pictures_by_item(root: Place, cache: str | None) -> Json:
    """With the top folder that each is in. Listing a large tree is slow, so this is kept until a folder changes."""
    stored = cache_folder(cache) / f"pictures-1-{derive_seed(str(root)):016x}.json"
    with suppress(OSError, ValueError):
        times, pictures = json.loads(stored.read_bytes())
        if times and all(os.stat(folder).st_mtime_ns == time for folder, time in times.items()):
            return pictures
    walk = () if is_url(root) else os.walk(str(root), followlinks=False)
    times = {
        path: os.stat(path).st_mtime_ns
        for folder, inner, _ in walk
        for path in (folder, *(f"{folder}/{n}" for n in inner))
    }
    pictures = defaultdict(list)
    for file, blob in files_in_folder(root):
        if blob and is_image_name(file):
            pictures[_plain(os.path.splitext(os.path.basename(file))[0])].append((_plain(file.partition("/")[0]), blob))
    with suppress(OSError):  # it is only a cache
        stored.parent.mkdir(parents=True, exist_ok=True)
        publish_text(stored, json.dumps([times, pictures]))
    return pictures


def _plain(name: object) -> str:
    return str(name).strip().casefold()
