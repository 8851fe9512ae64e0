"""Copying a subset of a pool into new shards, with DataComp's flags and files."""

import json
import os
import re
import tempfile
from dataclasses import fields
from pathlib import Path

from clipmill.curation.output import OutputFolder, refuse_overlap
from clipmill.curation.reshard_captions import require_coverage
from clipmill.curation.reshard_copy import ShardCopier
from clipmill.curation.reshard_options import ReshardOptions
from clipmill.curation.reshard_plan import ReshardPlan, plan_reshard
from clipmill.errors import ClipmillError, InputError, Problem, listing
from clipmill.parallel import map_in_order
from clipmill.seeds import derive_seed
from clipmill.shards.catalog import ShardCatalog
from clipmill.shards.manifest import Manifest
from clipmill.shards.members import too_large
from clipmill.shards.patterns import find_shards
from clipmill.shards.pool import Pool
from clipmill.shards.validation import (
    check_shards,
    numbering_gaps,
    shard_problems,
    summarize_shards,
    update_size_tables,
)
from clipmill.sources.caption_table import CaptionTable
from clipmill.sources.records import Alone
from clipmill.sources.uids import SubsetFile
from clipmill.storage.files import publish_copy
from clipmill.storage.journal import REJECTED
from clipmill.storage.urls import is_within, place_of
from clipmill.terminal import log, track

_DEFAULT_FORMAT = "{:08d}.tar"


def reshard(options: ReshardOptions) -> dict[str, int | bool]:
    """Returns the counts of the output, and whether it is finished."""
    pool, lost = _open_pool(options)
    subset = SubsetFile.read(options.subset_file) if options.subset_file else None
    table = None
    if options.caption_table:
        table = CaptionTable.open(options.caption_table, options.caption_table_key, options.index_cache, Alone())

    def checked_plan(folder: Path) -> ReshardPlan:
        plan = plan_reshard(pool, options, subset, folder)
        if table:
            require_coverage(pool, plan, table)
        return plan

    if options.dry_run:
        with tempfile.TemporaryDirectory() as folder:
            return _planned(checked_plan(Path(folder)))

    chosen, faces = subset.checksum if subset else "", ""
    if options.blur_metadata_map:
        from clipmill.curation.metadata import FaceTable

        faces = FaceTable(options.blur_metadata_map).version
    captions = [table.digest, repr(options.caption_table_prob)] if table else []
    settings = repr(options.that_decide_the_output())
    job = f"reshard-{derive_seed(pool.fingerprint, chosen, faces, settings, *captions):016x}"
    output = OutputFolder(options.output_dir, job, options.overwrite, shared=options.part is not None)
    with output.opened() as manifest, output.scratch() as scratch:
        if manifest is None:
            plan = checked_plan(scratch)
            output.claim()
            _copy(pool, plan, output, table)
            if options.part:
                log.info("This part is done. When all are, run the command with --merge in place of --part.")
                return _planned(plan)
            manifest = _merge(pool, plan, output, lost)
    missing = json.loads((output.path / "meta.json").read_text())["missing_uid_count"]
    return {"samples": manifest.samples, "shards": len(manifest.paths), "missing_uids": missing, "finished": True}


def _planned(plan: ReshardPlan) -> dict[str, int | bool]:
    return {"samples": plan.samples, "shards": plan.shard_count, "missing_uids": plan.missing_uids, "finished": False}


def _open_pool(options: ReshardOptions) -> tuple[Pool, list[Problem]]:
    """The pool, and what of the input is not in it."""
    if any(is_within(options.output_dir, place_of(source)) for source in options.inputs):
        raise InputError(f"{options.output_dir} is inside the input, and would become part of it. Choose another.")
    by_source = {source: _input_shards(source, options) for source in options.inputs}
    shards = list(dict.fromkeys(shard for own in by_source.values() for shard in own))
    refuse_overlap(options.output_dir, shards)
    if options.subset_file and os.path.basename(options.subset_file) == "sample_ids.npy":
        refuse_overlap(options.output_dir, [options.subset_file])
    if options.part:  # each part indexes a share, and then finds most of the rest done
        summarize_shards(shards[options.part[0] :: options.part[1]], options.index_cache, options.num_workers)
    summaries = dict(zip(shards, summarize_shards(shards, options.index_cache, options.num_workers), strict=True))
    check_shards(summaries, allow_damage=options.allow_damaged_shards)
    if options.write_shard_table and not options.dry_run:
        update_size_tables(summaries, options.shard_table)
    in_folders = [shard for source, own in by_source.items() if place_of(source).is_dir() for shard in own]
    if gaps := list(numbering_gaps(in_folders)):
        log.warning(f"The input's shards are not numbered without gaps:{listing(gaps, 5)}")
    lost = [problem for problem in shard_problems(summaries) if problem.kind == "damaged shard"]
    lost += [too_large(shard, layout) for shard, s in summaries.items() for layout in s.layouts if layout.too_large]
    catalog = ShardCatalog.from_summaries(shards, list(summaries.values()))
    return Pool(catalog, lambda layout: not layout.too_large, options.index_cache), lost


def _input_shards(source: str, options: ReshardOptions) -> list[str]:
    """All tars of the input, unless flags choose among them by number."""
    name_of = (options.shard_format or _DEFAULT_FORMAT).format
    if options.num_shards is not None:
        numbers = range(options.first_shard, options.first_shard + options.num_shards)
        return [os.path.join(source, name_of(number)) for number in numbers]
    shards = list(dict.fromkeys(find_shards(source)))
    if options.shard_format is None and not options.first_shard:
        return shards

    def is_chosen(name: str) -> bool:
        numbers = map(int, re.findall(r"\d+", name))
        return any(number >= options.first_shard and name_of(number) == name for number in numbers)

    if chosen := [shard for shard in shards if is_chosen(os.path.basename(shard))]:
        return chosen
    raise InputError(
        f"No shard is named like {name_of(options.first_shard)} or later; one is {shards[0]}. Check --shard-format."
    )


def _copy(pool: Pool, plan: ReshardPlan, output: OutputFolder, table: CaptionTable | None) -> None:
    options = plan.options
    part, parts = options.part or (0, 1)
    own = range(part, plan.shard_count, parts)
    undone = sorted(set(own) - output.receipts(own).keys())
    if options.merge and undone:
        names = [options.output_shard_format.format(number) for number in undone]
        raise InputError(
            f"{len(undone):,} shard(s) are not written yet. Run their parts, or leave --merge out:{listing(names, 5)}"
        )
    copier, workers = ShardCopier(pool, plan, output, table), min(options.num_workers, len(undone))
    for receipt in track(map_in_order(copier, undone, workers), "writing shards", len(own), len(own) - len(undone)):
        if options.verbose:
            log.info(f"wrote {receipt.facts.name}: {receipt.facts.samples:,} samples")


def _merge(pool: Pool, plan: ReshardPlan, output: OutputFolder, lost: list[Problem]) -> Manifest:
    options = plan.options
    receipts = list(output.receipts(range(plan.shard_count)).values())
    if len(receipts) < plan.shard_count:
        raise ClipmillError(f"Shards have vanished from {output.path} while it was written. Run the command again.")
    problems = [*lost, *plan.left_out, *(problem for receipt in receipts for problem in receipt.problems)]
    if options.subset_file:
        for name in ("sample_ids.npy", "missing_uids.txt"):
            publish_copy(plan.folder / name, output.path / name)
    if plan.missing_uids:
        log.warning(f"{plan.missing_uids:,} uid(s) are not in the pool: see {output.path / 'missing_uids.txt'}")
    if problems:
        examples = listing(problems, 3)
        log.warning(f"{len(problems):,} sample(s) or shard(s) are left out: see {output.path / REJECTED}{examples}")
    if options.caption_table:
        covered, drawn = (
            int(sum(receipt.tallies[name] for receipt in receipts)) for name in ("covered", "recaptioned")
        )
        share = covered / max(1, sum(receipt.facts.samples for receipt in receipts))
        log.info(f"{options.caption_table} has captions for {share:.1%} of the samples, and {drawn:,} got a new one.")
    meta = {
        **{field.name: str(getattr(options, field.name)) for field in fields(options)},
        "shard_format": options.shard_format or _DEFAULT_FORMAT,
        "processed_count": len(pool),
        "output_count": sum(receipt.facts.samples for receipt in receipts),
        "blur_count": int(sum(receipt.tallies["blur_count"] for receipt in receipts)),
        "blur_time": sum(receipt.tallies["blur_time"] for receipt in receipts),
        "output_shard_count": len(receipts),
        "worker_success": options.num_workers,  # a worker that fails ends the job before this point
        "missing_uid_count": plan.missing_uids,
        "cwd": os.getcwd(),
    }
    return output.finish([receipt.facts for receipt in receipts], problems, {"meta.json": json.dumps(meta, indent=1)})
