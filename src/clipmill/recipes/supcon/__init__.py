"""Supervised contrastive training on groups of images that belong together."""

from clipmill.package import Package, RecipeEntry

PACKAGE = Package(
    recipes={"supcon": RecipeEntry(f"{__name__}.options:SupconOptions", f"{__name__}.recipe:RECIPE")},
    tasks={"groups": f"{__name__}.same_group:SameGroupTask"},
    eval_options=("val_section", "section_field", "folder_field", "items_field"),
)
