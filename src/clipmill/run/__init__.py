"""The one place that wires a run together."""

from clipmill.gc_pause import gc_paused

# Everything here needs it, and collections would take a good part of the time to import it.
with gc_paused():
    import open_clip  # noqa: F401
