"""Keeping Python's garbage collector out of work that makes many lasting objects and no garbage."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def gc_paused() -> Iterator[None]:
    """It would walk all of torch's objects again and again."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if not gc.get_freeze_count():  # this pair moves what is new to the oldest generation, without a walk
            gc.freeze()
            gc.unfreeze()
        if was_enabled:
            gc.enable()
