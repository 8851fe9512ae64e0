"""Build each of open_clip's image-text configurations at a reduced depth, and report which towers get a fast path.

python -m tools.fast_path_coverage [NAME...]
"""

import json
import logging
import sys
import tempfile
from pathlib import Path

import open_clip
import torch
from open_clip.utils import to_2tuple

from clipmill.contracts import Json
from clipmill.towers.adapters import stock_towers
from clipmill.towers.fast_paths import fast_path
from clipmill.towers.tower import NotExactError

_DEPTH = 2
_VOCABULARY = 64
_TIMM_VITS = ("vit_", "eva", "vitamin", "naflexvit")


def reduced(config: Json) -> Json:
    """Tokenizers and transformers' text encoders would need a download, so a small text tower replaces the latter."""
    vision, text = config["vision_cfg"], config["text_cfg"]
    if vision.get("timm_model_name", "").startswith(_TIMM_VITS):
        vision["timm_model_kwargs"] = (vision.get("timm_model_kwargs") or {}) | {"depth": _DEPTH}
    elif isinstance(vision.get("layers"), int):
        vision["layers"] = _DEPTH
    if "hf_model_name" in text:
        config["text_cfg"] = text = {"width": 64, "heads": 1, "output_tokens": "multimodal_cfg" in config}
    text["layers"] = _DEPTH
    if "multimodal_cfg" in config:
        config["multimodal_cfg"]["layers"] = 1
    elif "attention_mode" not in text:
        text["vocab_size"] = _VOCABULARY
        text["eos_id"] = min(text.get("eos_id") or _VOCABULARY, _VOCABULARY - 1)
    return config


def paths_of(config: Json) -> dict[str, str]:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "open_clip_config.json").write_text(json.dumps({"model_cfg": config}))
        model = open_clip.create_model(f"local-dir:{folder}", load_weights=False).eval()
    text = config["text_cfg"]
    tokens = torch.randint(3, _VOCABULARY - 1, (2, text.get("context_length", 77)))
    tokens[:, 5], tokens[:, 6:] = text.get("eos_id", _VOCABULARY - 1), 0
    preprocess = {"size": to_2tuple(model.visual.image_size), "mean": [0.0], "std": [1.0]}
    paths: dict[str, str] = {}
    for side, tower in stock_towers(model, preprocess, tokens).items():
        try:
            paths[side] = type(fast_path(side, tower)).__name__
        except NotExactError as reason:
            paths[side] = f"stock ({reason})"
    return paths


def main(names: list[str]) -> None:
    logging.disable(logging.WARNING)  # that the weights are random
    is_fast = []  # for each configuration with a ViT
    for name in names or open_clip.list_models():
        config = open_clip.get_model_config(name)
        if "vision_cfg" not in config:
            continue
        vision, has_hf_text = config["vision_cfg"], "hf_model_name" in config.get("text_cfg", ())
        timm_name = vision.get("timm_model_name")
        is_vit = timm_name.startswith(_TIMM_VITS) if timm_name else not isinstance(vision.get("layers"), list)
        if (family := open_clip.traits_from_config(config).family.value) not in ("clip", "coca"):
            paths = dict.fromkeys(("image", "text"), f"stock (clipmill does not train {family} models)")
        elif not is_vit:  # no fast path applies, and these cannot be made shallower
            paths = paths_of(reduced(config | {"vision_cfg": {"layers": 1, "width": 64}})) | {
                "image": "stock (not a ViT)"
            }
        else:
            paths = paths_of(reduced(config))
        print(
            f"{name:<40} {paths['image']:<24} {'not built (transformers)' if has_hf_text else paths['text']}",
            flush=True,
        )
        if is_vit:
            is_fast.append(not paths["image"].startswith("stock"))
    print(f"{sum(is_fast)} of {len(is_fast)} with a ViT image tower get a fast one: {sum(is_fast) / len(is_fast):.0%}")


if __name__ == "__main__":
    main(sys.argv[1:])
