"""Captioning a whole data set into a table by uid."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import pyarrow
from PIL import Image
from torch import Tensor
from torch.utils.data import default_collate

from clipmill.contracts import Batch, Json
from clipmill.data.sweep import Columns, StoreResult, held_store, open_store_source, sweep
from clipmill.distributed import join_world
from clipmill.embeddings.store import StoredModel, StoreInfo
from clipmill.embeddings.writer import usual_part_size
from clipmill.images.decode import decode_image
from clipmill.models.built_model import BuiltModel
from clipmill.recipes.caption.inference import batch_size_of, describer
from clipmill.recipes.caption.options import CaptionOptions, SearchOptions
from clipmill.sources.records import Record
from clipmill.storage.urls import Place
from clipmill.terminal import log


@dataclass
class CaptionColumns(Columns[Tensor]):
    describe: Callable[[Tensor], list[str]]
    transform: Callable[[Image.Image], Tensor]
    max_pixels: int

    fields = (("caption", pyarrow.string()),)

    def read(self, record: Record) -> tuple[Tensor, Json]:
        return self.transform(Image.fromarray(decode_image(record.image, self.max_pixels))), {}

    def collate(self, samples: Sequence[Tensor]) -> Batch:
        return {"images": default_collate(list(samples))}

    def compute(self, batch: Batch, rows: Sequence[Json]) -> dict[str, pyarrow.Array]:
        return {"caption": pyarrow.array(self.describe(batch["images"]), pyarrow.string())}


def caption_data(
    built: BuiltModel, model: StoredModel, config: CaptionOptions, folder: Place, *, overwrite: bool
) -> StoreResult:
    with join_world(config.device, timeout=config.rank_timeout) as world:
        columns = CaptionColumns(describer(built, config, world.device), built.transform, config.max_image_pixels)
        source, data = open_store_source(folder, config, world, overwrite=overwrite)
        settings = config.model_dump(include={"precision", *SearchOptions.model_fields})
        info = StoreInfo(
            kind="captions", part_size=usual_part_size(len(source)), data=data, model=model, settings=settings
        )
        with held_store(folder, info, world, overwrite=overwrite) as store:
            result = sweep(store, source, columns, world, batch_size_of(config), config)
    log.info(f"{folder} has the captions of {result.samples:,} samples.")
    return result
