"""Small scenes in COCO's formats, and models with weights to fine-tune on them."""

import json

import open_clip
import torch
from PIL import Image
from safetensors.torch import save_file

from clipmill.recipes.regions.collages import Collages
from tests.support.samples import TINY_VIT, tiny_model

THINGS = ["apple", "bear", "cable car", "daisy", "eel", "fox"]
TINY_EVA = {
    "image_size": 16,
    "timm_model_name": "eva02_base_patch16_clip_224",
    "timm_pool": "token",
    "timm_proj": None,
    "timm_model_kwargs": {"img_size": 16, "patch_size": 4, "embed_dim": 32, "depth": 2, "num_heads": 2},
}


def _square(draws, size):
    label = draws.randrange(len(THINGS))
    return label, Image.new("RGBA", (size, size), (40 * label, 255 - 40 * label, 200, 255))


def coco_scenes(folder, train=14, val=5):
    """Returns an instance file of the things alone, the panoptic file and the file of class names."""
    collages = Collages(THINGS, _square, side=48, seed="tests")
    collages.write_scenes(folder, "train", train, with_masks=False)
    collages.write_scenes(folder, "val", val, with_masks=True)
    collages.write_class_names(folder / "classes.txt")
    instances = folder / "annotations/instances_train.json"
    edited(instances, lambda document: document.update(categories=document["categories"][:6]), instances.name)
    return instances, folder / "annotations/panoptic_val.json", folder / "classes.txt"


def edited(path, change, name="edited.json"):
    """A copy beside a JSON file, after `change` has altered its contents."""
    document = json.loads(path.read_text())
    change(document)
    (copy := path.with_name(name)).write_text(json.dumps(document))
    return copy


def weighted_model(folder, vision=TINY_VIT, seed=0, **settings):
    name = tiny_model(folder, vision, **settings)
    torch.manual_seed(seed)
    save_file(open_clip.create_model(name, load_weights=False).state_dict(), folder / "open_clip_model.safetensors")
    return name


def region_job(recipe, folder):
    instances, _, classes = coco_scenes(folder / "coco", val=0)
    options = {"recipe": recipe, "model": weighted_model(folder / "student"), "train_data": instances}
    options |= {"det_image_size": 24, "max_boxes": 4}
    if recipe == "regionclip":
        return options | {"federated_classes": 5, "global_batch_size": 6, "max_boxes": 1}
    if recipe == "densevlm":
        teacher = weighted_model(folder / "teacher", TINY_VIT | {"image_size": 20, "patch_size": 5}, 1, embed_dim=12)
        return options | {"distill_model": teacher, "class_names": classes, "confidence_threshold": 0.6}
    return options


def padded_crop(image, box, side):
    """With Pillow alone: what the box has of the picture, in the centre of a black square."""
    crop = image.crop([round(float(min(max(0, edge), limit))) for edge, limit in zip(box, image.size * 2, strict=True)])
    width, height = (max(1, round(length * side / max(crop.size))) for length in crop.size)
    square = Image.new("RGB", (side, side))
    square.paste(crop.resize((width, height), Image.Resampling.BICUBIC), ((side - width) // 2, (side - height) // 2))
    return square
