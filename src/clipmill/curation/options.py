"""The options of `filter` and `dedupe`, for the command line and for Python alike."""

from typing import Annotated, Literal, Self, get_args

from pydantic import Field

from clipmill.config.layers import refuse_unknown
from clipmill.errors import InputError
from clipmill.options.base import Options, changed_among, flag_of, refuse_changed, require_together, validated
from clipmill.options.values import ONE_OR_MORE, Count, Joined, Location, PositiveCount, Share
from clipmill.parallel import usable_cores
from clipmill.storage.urls import place_of

FilterName = Literal[
    "no_filter",
    "basic_filter",
    "clip_score",
    "laion2b",
    "text_based",
    "image_based",
    "image_based_intersect_clip_score",
    "intersection",
    "union",
]
Arch = Literal["b32", "l14"]
Preference = Literal["score", "size", "first"]
Locations = Annotated[tuple[Location, ...], ONE_OR_MORE]
FILTER_NAMES = get_args(FilterName)
COMBINATIONS = ("intersection", "union")
DEFAULT_ARCH: Arch = "l14"
DEFAULT_WORDNET = "/usr/share/wordnet"
DEFAULT_THRESHOLD = 0.95
DEFAULT_PROBES = 4


class _SubsetOptions(Options):
    arch: Arch = DEFAULT_ARCH
    html: Location | None = None
    data: Joined | None = None

    @classmethod
    def checked(cls, **values: object) -> Self:
        refuse_unknown(values, cls.model_fields, {})
        options = validated(cls, values, {})
        require_together(options, {"data": "html"})
        options.check()
        return options

    def check(self) -> None:
        raise NotImplementedError


class FilterOptions(_SubsetOptions):
    name: FilterName
    save_path: Location
    metadata_dir: Location | None = None
    score_column: str | None = None
    lower_is_better: bool = False
    threshold: float | None = None
    fraction: Share | None = None
    wordnet: Location = DEFAULT_WORDNET
    synsets: Location | None = None
    centroids: Location | None = None
    targets: Location | None = None
    subsets: Locations = ()
    num_workers: Count = Field(default_factory=usable_cores)
    batch_size: PositiveCount = 1024

    def check(self) -> None:
        uses = {
            ("threshold", "fraction", "score_column", "lower_is_better"): "clip_score" in self.name,
            ("html",): self.name == "clip_score",
            ("wordnet", "synsets"): self.name == "text_based",
            ("centroids", "targets"): "image_based" in self.name,
            ("subsets",): self.name in COMBINATIONS,
        }
        for names, is_used in uses.items():
            if not is_used and (given := changed_among(self, names)):
                raise InputError(f"--name {self.name} does not use {flag_of(given[0])}.")
        if self.score_column:
            refuse_changed(self, ["arch"], "has no effect with --score-column. Remove one of them.")
        elif self.threshold is not None and abs(self.threshold) > 1:
            raise InputError(
                f"--threshold {self.threshold:g} is not a cosine similarity. Give -1 to 1, or name a --score-column."
            )
        _check_outputs(self.save_path, self.html)


class DedupeOptions(_SubsetOptions):
    store: Location
    output: Location
    threshold: Annotated[float, Field(gt=0, le=1)] = DEFAULT_THRESHOLD
    against: Locations = ()
    leaks_only: bool = False
    subset: Location | None = None
    prefer: Preference = "score"
    keep_captions: bool = False
    exact: bool = False
    probes: PositiveCount = DEFAULT_PROBES
    dropped: Location | None = None

    def check(self) -> None:
        require_together(self, {"leaks_only": "against"})
        if self.leaks_only:
            refuse_changed(self, ["prefer", "keep_captions"], "has no effect with --leaks-only. Remove one of them.")
        if self.exact:
            refuse_changed(self, ["probes"], "has no effect with --exact. Remove one of them.")
        store = place_of(self.store).resolve()
        if store in (place_of(other).resolve() for other in self.against):
            raise InputError(f"--against {self.store} would drop every sample. Give the store of another dataset.")
        if self.dropped and place_of(self.dropped).resolve().parent == store:
            raise InputError(f"--dropped {self.dropped} would be read as a part of {self.store}. Put it elsewhere.")
        _check_outputs(self.output, self.html, self.dropped)


def _check_outputs(*names: str | None) -> None:
    """Before the work, which may take hours."""
    places = [place_of(name).resolve() for name in names if name is not None]
    for place in places:
        if place.is_dir():
            raise InputError(f"{place} is a folder. Give the name of a file to write.")
        if places.count(place) > 1:
            raise InputError(f"{place} is named for two outputs. Give each a file of its own.")
