"""The options of a run's checkpoints and logs."""

from typing import Annotated, Literal

from pydantic import field_validator

from clipmill.options.base import Options, option
from clipmill.options.values import (
    COMMA_SEPARATED,
    Amount,
    Count,
    FilePath,
    Location,
    PositiveAmount,
    PositiveCount,
)


class CheckpointOptions(Options):
    """Run folder and checkpoints"""

    output_dir: FilePath = option(
        "logs", "Folder for runs, on disk or in a bucket. Logs and checkpoints go to <output-dir>/<name>"
    )
    name: str | None = option(
        None,
        "Name of the run. Running again with the same name resumes it (default: <scale>_scale, or derived from the "
        "options)",
    )
    description: str = option("", "A note that is kept with the run")
    remote_sync: FilePath | None = option(
        None, "Mirror the local run folder, with its checkpoints, to <remote-sync>/<name>, such as in an S3 bucket"
    )
    remote_sync_frequency: PositiveAmount = option(300, "Seconds between copies of the logs to a bucket")
    resume: Location = option(
        "latest",
        "What to resume from: latest for the run's newest checkpoint, the path of a checkpoint, or a file of weights "
        "to fine-tune from step 0",
    )
    continue_from: FilePath | None = option(
        None,
        "Start a new run from this run or checkpoint, with its weights, optimizer state, position in the data and "
        "options",
    )
    save_every_steps: Count = option(0, "Save a checkpoint every N steps. 0 turns this off")
    save_every_minutes: Amount = option(
        15, "Save a checkpoint when this many minutes have passed since the last one. 0 turns this off"
    )
    save_frequency: Count = option(0, "Save a checkpoint every N epochs. 0 turns this off")
    num_checkpoints: PositiveCount | None = option(
        None, "Divide the run into N epochs, and save a checkpoint after each"
    )
    keep_checkpoints: Count | None = option(
        None,
        "Keep only the newest N checkpoints. 0 keeps all (default: the newest 3, and all that were saved at the end "
        "of an epoch)",
    )
    delete_previous_checkpoint: bool = option(False, "The same as --keep-checkpoints 2")
    export: Literal["native", "open_clip", "transformers", "sentence-transformers", "onnx", "none"] = option(
        "none",
        "Export the model in this format to <run>/export at the end of the run. native is the library that the model "
        "came from",
    )

    @field_validator("name")
    @classmethod
    def _stays_inside(cls, name: str | None) -> str | None:
        if name is not None and (name.startswith("/") or ".." in name.split("/") or not name.strip()):
            raise ValueError("give a folder name; --output-dir says where it goes")
        return name


class LoggerOptions(Options):
    """Logging"""

    log_every_n_steps: PositiveCount = option(100, "Log the metrics every N steps")
    debug: bool = option(False, "Also log the libraries' versions, every option and every trained parameter")
    log_local: bool = option(
        False, "Let the first rank of every other node write its log to out-<rank>.log in the run folder"
    )
    histogram_every_steps: Count = option(
        0,
        "Log histograms of the weights, and of the gradients before clipping, every N steps. 0 turns this off",
    )
    report_to: Annotated[tuple[Literal["tensorboard", "wandb"], ...], COMMA_SEPARATED] = option(
        ("tensorboard",), "Loggers to use: tensorboard, wandb, both with a comma, or none"
    )
    report_to_wandb: bool = option(False, "Add wandb to --report-to")
    report_to_tb: bool = option(False, "Add tensorboard to --report-to")
    wandb_project_name: str = option("open-clip", "Name of the Weights & Biases project")
    wandb_notes: str = option("", "Notes for the Weights & Biases run")
