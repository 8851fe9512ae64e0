"""The published models that a run started from, by their names on the Hugging Face Hub."""

import re

import open_clip

from clipmill.options.model import ModelOptions

_REPOSITORY = re.compile(r"(?:hf:|hf-hub:)?(\w[\w.-]*(?:/[\w.-]+)?)")
_IN_THE_CACHE = re.compile(r"/models--([\w.-]+)/snapshots/")


def base_models(options: ModelOptions) -> list[str]:
    """Folders and files of one's own are left out, since the Hub refuses a card that names one."""
    if options.pretrained:
        published = open_clip.get_pretrained_cfg(options.model.replace("/", "-"), options.pretrained)
        names = ["/".join(published.get("hf_hub", "").split("/")[:2]) if published else f"/{options.pretrained}"]
    elif options.vision_model:
        names = [options.vision_model, options.text_model or ""]
    else:
        names = [options.model] if ":" in options.model else []
    matches = (_IN_THE_CACHE.search(name) or _REPOSITORY.fullmatch(name) for name in names)
    return list(dict.fromkeys(match[1].replace("--", "/") for match in matches if match))
