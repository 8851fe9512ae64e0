"""The order of grouped data, as a pure function of the seed and the step."""

import numpy as np
from numpy.typing import NDArray

from clipmill.contracts import Ref
from clipmill.data.samplers import Passes
from clipmill.seeds import derive_seed, permute, scramble

_ATTEMPTS_IN_A_GROUP = 50


class GroupSampler:
    """Each step has a few `items` from each of some groups. The groups' records lie end to end, from `starts`.

    Groups come in shuffled passes. Each visit to a group takes its next few items, in passes of their own.
    """

    def __init__(self, starts: NDArray[np.int64], items: int, batch_size: int, seed: int) -> None:
        self._starts = starts
        self._items = items
        self._batch_size = batch_size
        self._groups = Passes(len(starts) - 1, 1, derive_seed(seed, "groups"))
        self._seed = seed

    def refs(self, step: int, rows: range) -> list[Ref]:
        positions = np.arange(rows.start, rows.stop, dtype=np.uint64) + np.uint64(step * self._batch_size)
        slots, within = np.divmod(positions, np.uint64(self._items))
        groups, visits = self._groups.at(slots), slots // np.uint64(self._groups.size)
        starts = self._starts
        firsts = starts[groups].astype(np.uint64)
        sizes = starts[groups + np.uint64(1)].astype(np.uint64) - firsts
        rounds, turns = np.divmod(visits, sizes // np.uint64(self._items))
        places = turns * np.uint64(self._items) + within
        keys = scramble(rounds, scramble(groups, derive_seed(self._seed, "items")))
        for size in np.unique(sizes).tolist():
            places[sizes == size] = permute(places[sizes == size], size, keys[sizes == size])
        return list(
            map(Ref, (firsts + places).tolist(), scramble(positions, derive_seed(self._seed, "sample")).tolist())
        )

    def substitute(self, ref: Ref, attempt: int) -> Ref:
        """From its own group, unless all of that seems unreadable."""
        group = int(np.searchsorted(self._starts, ref.record, side="right")) - 1
        peers = range(*self._starts[group : group + 2]) if attempt < _ATTEMPTS_IN_A_GROUP else range(self._starts[-1])
        return Ref(peers[derive_seed(ref.seed, attempt) % len(peers)], ref.seed)
