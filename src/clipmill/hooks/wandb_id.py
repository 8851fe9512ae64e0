"""The id of a run in wandb. It is random and kept in the run folder, so a deleted and restarted run is a new one."""

import json
import secrets
from pathlib import Path

import yaml

from clipmill.options.common import CommonOptions
from clipmill.options.derived import run_folder
from clipmill.seeds import derive_seed
from clipmill.storage.files import publish_text

_FILE = "wandb.json"


def keep_wandb_id(config: CommonOptions, stored_config: Path) -> None:
    """Store an id if the run needs one. Call this while `stored_config` is still that of the previous launch."""
    file = stored_config.with_name(_FILE)
    if _read(file).get("name") == config.name:
        return
    if not file.exists() and _has_used_wandb(stored_config, config.name):
        run_id = f"{derive_seed(str(run_folder(config))):x}"  # as in release 0.1.0, which stored none
    elif "wandb" in config.report_to:
        run_id = secrets.token_hex(8)  # also for a folder that was copied to another name
    else:
        return
    publish_text(file, json.dumps({"format_version": 1, "id": run_id, "name": config.name}) + "\n")


def wandb_id(folder: Path) -> str:
    return _read(folder / _FILE)["id"]


def _read(file: Path) -> dict[str, str]:
    """Nothing if it is missing or damaged."""
    try:
        stored = json.loads(file.read_bytes())
        return {"id": stored["id"], "name": stored["name"]}
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        return {}


def _has_used_wandb(stored_config: Path, name: str | None) -> bool:
    try:
        stored = yaml.safe_load(stored_config.read_bytes())
        has_logged = "wandb" in stored["report_to"] or stored_config.with_name("wandb").is_dir()
        return has_logged and stored["name"] == name
    except (FileNotFoundError, yaml.YAMLError, KeyError, TypeError):
        return False
