"""A run's plan as lines of text and as JSON. `--dry-run` prints these."""

from clipmill.contracts import Json
from clipmill.engine.optimizers import describe_optimizer
from clipmill.run.memory_estimate import GIB
from clipmill.run.plan import RunPlan


def plan_as_json(plan: RunPlan) -> Json:
    config = plan.config
    return {
        "model": config.model,
        "loss": plan.loss,
        **config.model_dump(
            include={"lr", "beta1", "beta2", "eps", "wd", "precision", "read_run", "grad_clip_norm"}
            | {"data_order", "lanes", "shuffle_block"}
        ),
        "lr_scheduler": plan.schedule.name,
        "warmup": plan.schedule.warmup,
        "global_batch_size": plan.split.global_size,
        **(
            {"naflex_batch_sizes": dict(zip(n.seq_lens, n.batch_sizes.sizes, strict=True))}
            if (n := plan.naflex)
            else {}
        ),
        "rank_batch_sizes": plan.split.rank_sizes,
        "micro_batches": plan.split.micro_batches,
        "micro_batch_size": plan.split.largest_micro_batch,
        "grad_checkpointing": plan.split.recompute,
        "recomputed_share": plan.split.recomputed_share if plan.split.recompute else 0,
        "kept_graphs": plan.split.kept_graphs,
        "estimated_memory_gib": plan.memory.estimated / GIB,
        "device_memory_gib": plan.memory.present / GIB,
        "total_steps": plan.schedule.total_steps,
        "completed_steps": plan.first_step,
        "samples": len(plan.data.source),
        "shards": plan.data.shard_count,
        "passes": plan.passes,
        "source_shares": plan.data.shares,
        "source_passes": plan.source_passes,
        "run_folder": str(plan.folder.path),
    }


def plan_summary(plan: RunPlan) -> dict[str, str]:
    config, split, schedule, source = plan.config, plan.split, plan.schedule, plan.data.source
    sizes = " or ".join(map(str, sorted(set(split.rank_sizes))))
    names = (config.train_data or "").split("::", len(plan.data.sizes) - 1)
    sources = zip(plan.data.sizes, plan.data.shares, plan.source_passes, names, strict=True)
    source_lines = {
        f"source {number}": f"{size:,} samples, {share:.1%} of the run, {passes:.3g} pass(es): {name}"
        for number, (size, share, passes, name) in enumerate(sources, start=1)
    }
    reading = plan.data.describe_order(config)
    shards = f" in {plan.data.shard_count:,} shard(s)" if plan.data.shard_count else ""
    optimizer, settings = describe_optimizer(config)
    resumed = f"; {plan.first_step:,} done in {saved.path}" if (saved := plan.checkpoint or plan.start.theirs) else ""
    is_blended = config.alpha not in (None, 1)
    steps = f"steps {plan.phase.first_step + 1:,} to {plan.phase.last_step:,}"
    passes = f"with {plan.passes:.3g} pass(es) over this data by step {plan.phase.last_step:,}"
    passes = f"which is {plan.passes:.3g} pass(es) over the data" if plan.course.is_plain else passes
    return {
        "run folder": str(plan.folder.path),
        **({"continues": f"{parent.checkpoint}, at step {parent.step:,}"} if (parent := plan.course.parent) else {}),
        **({"phase": f"{plan.number + 1} of {len(config.phases)}, {steps}"} if config.phases else {}),
        "model": config.model,
        "data": f"{len(source):,} samples{shards}, read {reading}",
        **(source_lines if len(source_lines) > 1 else {}),
        **({"position": _describe_position(plan)} if len(plan.orders) > 1 else {}),
        **plan.survey,
        "batch": f"{split.global_size:,} over {split.world_size} rank(s): {sizes} each, "
        f"in {split.micro_batches} micro-batch(es) of up to {split.largest_micro_batch}",
        **({"NaFlex": plan.naflex.describe()} if plan.naflex else {}),
        "memory": plan.memory.describe() + split.describe_memory_use(),
        "steps": f"{schedule.total_steps:,}, {passes}{resumed}",
        "loss": plan.loss,
        "optimizer": f"{optimizer}, lr {config.lr:g} ({schedule.name}, warmup {schedule.warmup:,}), {settings}",
        **({"augmentation": plan.ramp.describe()} if plan.ramp else {}),
        "evaluation": plan.unopened or "; ".join(task.describe() for task in plan.evaluations) or "none",
        **({"blend": f"evaluation and export take {config.alpha:g} of the training"} if is_blended else {}),
        **({"best.pt": f"by {plan.best_metric}"} if plan.best_metric else {}),
        **({"average": f"of the weights, with decay {config.ema_decay:g}"} if config.ema_decay else {}),
    }


def format_summary(lines: dict[str, str]) -> list[str]:
    width = max(map(len, lines))
    return [f"{name:<{width}}  {text}" for name, text in lines.items()]


def _describe_position(plan: RunPlan) -> str:
    known = {name for order in plan.orders[:-1] for name in order.ids}
    states = ["continues where it stopped" if name in known else "is new to the run" for name in plan.orders[-1].ids]
    return "; ".join(f"source {number} {state}" for number, state in enumerate(states, start=1))
