"""`embed`: the embeddings and the score of every sample of a data set."""

from contextlib import suppress

from clipmill.config.arguments import Data, Names, PathName, public_function
from clipmill.config.model_choice import Model, choose_model
from clipmill.config.train_config import TrainConfig
from clipmill.data.augment import Augment
from clipmill.data.sweep import StoreResult, held_store, open_store_source, sweep
from clipmill.distributed import World
from clipmill.embeddings.layouts import Layout
from clipmill.embeddings.options import EMBED_OPTIONS, LayoutName, StoreDtype, check_arch, store_config
from clipmill.embeddings.store import StoredModel, StoreInfo
from clipmill.embeddings.views import StoredViews
from clipmill.embeddings.writer import usual_part_size
from clipmill.engine.precision import compute_dtype
from clipmill.errors import DamagedSampleError, InputError
from clipmill.evaluation.embedding_columns import EmbeddingColumns, first_caption
from clipmill.evaluation.view_columns import ViewColumns
from clipmill.models.naflex import takes_patches
from clipmill.options.base import changed_among, flag_of
from clipmill.options.data import CAPTION_OPTIONS
from clipmill.options.optimization import DEFAULT_BATCH_SIZE
from clipmill.options.paths import absolute
from clipmill.run.inference_world import inference_world
from clipmill.run.load import OpenedModel, open_model
from clipmill.sources.captions import Captions
from clipmill.sources.pair_reader import PairReader
from clipmill.sources.records import Source, share_of
from clipmill.sources.snapshots import joined_sources
from clipmill.sources.uids import stored_members
from clipmill.storage.urls import place_of
from clipmill.terminal import log, track
from clipmill.towers.dual_encoder import Towers

_RECORDS_TO_JUDGE_BY = 64


@public_function(EMBED_OPTIONS)
def embed(
    model: Model,
    data: Data,
    output: PathName,
    *,
    layout: LayoutName | None = None,
    arch: str | None = None,
    store_dtype: StoreDtype = "float32",
    overwrite: bool = False,
    ema: bool = False,
    allow_import: Names = (),
    **options: object,
) -> StoreResult:
    """Write each sample's image embedding, text embedding and score to Parquet files. Every rank must make the call.

    Args:
        model: A run folder, a checkpoint, anything that `train` takes as `model`, or what `load` returned.
        data: Anything that `train` takes as `train_data`, as a path or in memory. Captions are optional.
        output: The folder for the store, on disk or in a bucket. An unfinished store is continued.
        layout: Also write a copy in this tool's layout, inside the output folder.
        arch: The model's name in the columns of the layout "datacomp". By default "l14".
        store_dtype: The data type of the stored embeddings.
        overwrite: Replace what an earlier call stored in the output folder.
        ema: Use the EMA weights, which a run keeps with `ema_decay`.
        allow_import: The import paths that a stored model may import.
        **options: The other flags of `clipmill embed`, such as `batch_size`, `precision`, `device` and `views`.
    """
    choice, folder = choose_model(model, ema, allow_import), place_of(absolute(str(output)))
    check_arch(layout, arch)
    config = store_config(choice.name, joined_sources(data), options, EMBED_OPTIONS)
    with inference_world(config) as world:
        source, stored_data = open_store_source(folder, config, world, overwrite=overwrite)
        world.on_main(lambda: _check_captions(source, config))
        opened = open_model(config, config.cache_dir, world, ema=choice.ema, allowed=choice.allow_import)
        built, dtype = opened.built, compute_dtype(config.precision)
        if not built.is_dual_encoder:
            raise InputError(f"{config.model} is a {built.kind}, which has no embeddings. Give a CLIP-style model.")
        if config.views and takes_patches(built.architecture):
            raise InputError("--views cannot be combined with NaFlex. Remove it.")
        opened.mention_alpha()
        info = StoreInfo(
            kind="embeddings",
            part_size=usual_part_size(len(source)),
            data=stored_data,
            model=_describe(opened),
            settings={"precision": config.precision, "store_dtype": store_dtype},
        )
        towers = Towers(built.model.to(world.device).eval(), built.preprocess, built.tokenizer, fast=config.fast_towers)
        columns = EmbeddingColumns.of(built, towers, config, dtype, store_dtype)
        with held_store(folder, info, world, overwrite=overwrite) as store:
            batch_size = config.batch_size or DEFAULT_BATCH_SIZE
            if config.views:
                views, augment = StoredViews(store), Augment(config.aug_cfg, built.preprocess)
                world.on_main(views.begin)
                with_views = ViewColumns(columns, views, augment, PairReader.from_options(config))
                result = sweep(store, source, with_views, world, batch_size, config)
                world.on_main(views.finish)
            else:
                result = sweep(store, source, columns, world, batch_size, config)
            if layout:
                _copy_to(Layout(store, layout, arch or "l14"), world)
    log.info(f"{folder} has the embeddings of {result.samples:,} samples.")
    return result


def _check_captions(source: Source, config: TrainConfig) -> None:
    """Pictures alone are fine, unless a flag says where the captions are."""
    if config.caption_table and config.caption_table_prob < 1 and not config.views:
        log.info("note: a sample's own caption is scored where it has one. --caption-table-prob 1 scores the new ones.")
    captions, records = Captions.from_options(config), source.read(range(min(len(source), _RECORDS_TO_JUDGE_BY)))
    for record in records:
        with suppress(DamagedSampleError):
            if first_caption(captions, record):
                return
    keys = sorted(captions.keys_in(records[0]) | {*stored_members(records[0].members)})[:20]
    found = f" The first has: {', '.join(keys)}." if keys else ""
    if given := changed_among(config, CAPTION_OPTIONS):
        raise InputError(f"None of the first {len(records)} samples has a caption under {flag_of(given[0])}.{found}")
    if config.views:
        raise InputError(f"--views needs captions, and none of the first {len(records)} samples has one.{found}")
    log.info(f"note: the first {len(records)} samples have no caption, and so get no score or text embedding.{found}")


def _describe(opened: OpenedModel) -> StoredModel:
    model = opened.built.model
    bias = None if model.logit_bias is None else model.logit_bias.item()
    facts = {"width": model.embed_dim, "logit_scale": model.logit_scale.exp().item(), "logit_bias": bias}
    return opened.describe().model_copy(update=facts)


def _copy_to(layout: Layout, world: World) -> None:
    missing = world.on_main(layout.missing_parts)
    own = share_of(len(missing), world)
    for place in track(own, f"{layout.name} layout", len(own)):
        layout.write(missing[place])
    world.gather(None)
    log.info(f"{layout.folder} has a copy in the layout of {layout.name}.")
