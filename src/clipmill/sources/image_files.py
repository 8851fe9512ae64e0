"""Images that are named one by one, or by their folders."""

from collections.abc import Sequence

from clipmill.errors import DamagedSampleError, InputError
from clipmill.shards.index import MAX_MEMBER_BYTES
from clipmill.sources.archives import files_in_folder
from clipmill.sources.file_list import is_image_name
from clipmill.storage.files import open_stream
from clipmill.storage.urls import place_of


def find_pictures(names: Sequence[str]) -> list[str]:
    """In the given order, with each folder's images in the order of their names."""
    found: list[str] = []
    for name in names:
        if (place := place_of(name)).is_dir():
            own = sorted(file for file, _ in files_in_folder(place) if is_image_name(file))
            if not own:
                raise InputError(f"There are no images in {name}.")
            found += [f"{name.rstrip('/')}/{file}" for file in own]
        elif place.exists():
            found.append(name)
        else:
            raise InputError(f"There is no image or folder at {name}.")
    return found


def read_picture(name: str) -> bytes:
    try:
        with open_stream(name) as file:
            data = file.read(MAX_MEMBER_BYTES + 1)
    except OSError as error:
        raise DamagedSampleError(error.strerror or str(error)) from None
    if len(data) > MAX_MEMBER_BYTES:
        raise DamagedSampleError(f"it is over {MAX_MEMBER_BYTES >> 20} MiB")
    return data
