"""Training an encoder and a decoder to describe images."""

from clipmill.package import Command, Package, RecipeEntry

_PURPOSE = "generate captions for images with a captioner or a CoCa model"
PACKAGE = Package(
    recipes={"caption": RecipeEntry(f"{__name__}.options:CaptionOptions", f"{__name__}.recipe:RECIPE")},
    eval_options=("beam_size", "min_length", "max_length", "length_penalty"),
    model_kinds={"captioner": f"{__name__}.model_kind:CAPTIONER"},
    commands={"caption": Command(_PURPOSE, f"{__name__}.command", f"{__name__}.api:caption", fills_a_store=True)},
)
