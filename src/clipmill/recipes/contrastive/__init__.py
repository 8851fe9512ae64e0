"""Image-text contrastive training, with distillation and CoCa."""

from clipmill.package import Package, RecipeEntry

PACKAGE = Package(
    recipes={"contrastive": RecipeEntry(f"{__name__}.options:ContrastiveOptions", f"{__name__}.recipe:RECIPE")},
    eval_options=("group_key", "matryoshka_dims"),
)
