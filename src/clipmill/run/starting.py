"""The model that a run started from, which teachers and blends need again in every launch."""

from clipmill.errors import InputError
from clipmill.models.built_model import BuiltModel
from clipmill.models.weights import digest_of
from clipmill.models.wise_ft import Blender
from clipmill.run.plan import RunPlan
from clipmill.run.resume import build_start


def rebuild_start(plan: RunPlan, digest: str | None) -> BuiltModel:
    """Without a `digest` the run started from random weights, which its seed gives again."""
    config = plan.config
    earlier = plan.checkpoint.facts.config.get("pretrained") if plan.checkpoint else None
    likeliest = plan.starting_weights or config.pretrained or earlier
    for weights in dict.fromkeys([likeliest, plan.origin or likeliest]):
        built = build_start(config.model_copy(update={"pretrained": weights}), config.cache_dir)
        if digest in (None, digest_of(built.model)):
            return built
    raise InputError(
        f"{likeliest or config.model} no longer has the weights that {plan.folder.path} started from, "
        "and the run still needs them. Put them back, or give a new --name."
    )


def open_blender(plan: RunPlan, built: BuiltModel) -> Blender | None:
    if (alpha := plan.config.alpha) is not None and plan.recipe.own_model:
        raise InputError(f"--alpha does not apply to --recipe {plan.config.recipe}, which builds a model. Remove it.")
    if alpha is None or alpha == 1:
        return None
    if (start := built.start()).weights is None:
        raise InputError("The run starts from random weights, so --alpha has nothing to blend with. Remove it.")
    return Blender(start.model, alpha)
