"""Fine-tuning an image tower so that its cells, and not only its pooled embedding, line up with text."""

from clipmill.package import Package, RecipeEntry

PACKAGE = Package(
    recipes={
        "clipself": RecipeEntry(f"{__name__}.options:ClipSelfOptions", f"{__name__}.clipself:RECIPE"),
        "regionclip": RecipeEntry(f"{__name__}.options:RegionClipOptions", f"{__name__}.regionclip:RECIPE"),
        "densevlm": RecipeEntry(f"{__name__}.options:DenseVlmOptions", f"{__name__}.densevlm:RECIPE"),
    },
    tasks={"regions": f"{__name__}.panoptic:PanopticTask"},
    eval_options=(
        "det_image_size",
        "min_box_size",
        "max_box_size",
        "val_image_root",
        "val_segm_root",
        "val_class_embeddings",
    ),
)
