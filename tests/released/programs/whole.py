"""A recipe from nothing, a changed one, a data set, a tokenizer and an encoder, as 0.1.0 let them be written."""

import io
import json
import math
import random
from dataclasses import dataclass, replace

import torch
from PIL import Image
from torch import nn
from torch.nn import functional

from clipmill import InputError, TrainConfig
from clipmill.extending import (
    RECIPES,
    Augmenting,
    Batch,
    BuiltModel,
    DamagedSampleError,
    Dataset,
    Evaluation,
    Method,
    Objective,
    Outputs,
    Recipe,
    Record,
    Tokenizer,
    Transform,
)


def read(record: Record):
    caption = record.members["txt"].decode()
    if caption.count(" ") == 1:
        raise DamagedSampleError(f"{record.key} in {record.origin} has two words")
    return Image.open(io.BytesIO(record.image)), caption


@dataclass(frozen=True)
class Dimming(Transform, Augmenting):
    prepare: object
    tokenizer: object
    strength: float = 1.0

    def sample(self, record: Record, seed: int):
        image, caption = read(record)
        return self.prepare(image) * (1 - self.strength * random.Random(seed).random()), caption

    def collate(self, samples) -> Batch:
        images, captions = zip(*samples, strict=True)
        return {"images": torch.stack(images), "texts": self.tokenizer(list(captions))}

    def at_strength(self, strength: float) -> Transform:
        return replace(self, strength=strength)


class Pulling(Objective):
    has_joint_loss = True

    def __init__(self, model, pull):
        super().__init__()
        self.model, self.pull = model, pull

    def prepare(self, batch: Batch) -> Batch:
        return batch | {"weights": (batch["texts"] > 0).sum(1).float()}

    def counts(self, batch: Batch):
        return {"distance": batch["weights"].sum()}

    def forward(self, batch: Batch) -> Outputs:
        images = self.model.encode_image(batch["images"], normalize=True)
        texts = self.model.encode_text(batch["texts"], normalize=True)
        distance = ((images - texts).square().sum(1) * batch["weights"]).sum()
        features = {"images": images, "texts": texts, "scale": self.model.logit_scale.exp().expand(len(images))}
        return Outputs(features=features, sums={"distance": self.pull * distance})

    def joint_loss(self, features, rows: range):
        logits = features["scale"][0] * features["images"][rows.start : rows.stop] @ features["texts"].T
        return functional.cross_entropy(logits, torch.tensor(rows), reduction="sum") / len(features["texts"])

    def sharding_units(self):
        return list(self.model.visual.transformer.resblocks)

    def after_update(self):
        self.model.logit_scale.clamp_(0, 2)

    def gauges(self):
        return {"own_scale": self.model.logit_scale.exp().sum()}


class Length(Evaluation):
    epochs_between = 0
    metric_names = ("length",)

    def describe(self):
        return "the length of one text's embedding"

    def evaluator(self, built: BuiltModel, world, batch_size: int):
        tokens = built.tokenizer(["a red dog"]).to(world.device)
        return lambda model: {"length": world.sum(model.encode_text(tokens).norm()).item() / world.size}


def choose_loss(config: TrainConfig, architecture):
    if config.siglip or "embed_dim" not in architecture:
        raise InputError("This recipe needs one of open_clip's CLIP models.")
    return "pulling"


def open_data(config: TrainConfig, team):
    assert team.on_main(lambda: team.rank) == 0
    assert team.on_all(lambda: team.rank) == list(range(team.size))
    return RECIPES["contrastive"].open_data(config, team)


def pulling(pull: float):
    def build(config: TrainConfig, built: BuiltModel) -> Method:
        start = built.start()
        seen = {
            "options": [config.lr, config.wd, config.seed, config.global_batch_size, config.aug_cfg.scale],
            "other options": [config.temperature, config.max_boxes, config.decoder, config.coca_caption_loss_weight],
            "recipe": [config.recipe_args, config.recipe_like, config.distill_model, config.lock_text],
            "model": [built.architecture["embed_dim"], built.tokenizer.context_length, built.weights is None],
            "start": [isinstance(start, BuiltModel), start.model is built.model],
            "preprocess": [built.preprocess[key] for key in ("size", "mean", "std", "interpolation", "resize_mode")],
            "description": [key in built.describe() for key in ("model_cfg", "preprocess_cfg", "tokenizer_files")],
        }
        objective = Pulling(built.model, pull=0)

        def set_up(model, world):
            objective.pull = pull * world.is_main * model.visual.output_dim / 8

        return Method(
            objective,
            Dimming(built.transform, built.tokenizer),
            [{"params": list(built.model.parameters()), "weight_decay": config.wd}],
            math.log,
            {"pull": f"{pull:g}"},
            set_up,
            {"seen.json": json.dumps(seen).encode()},
        )

    def illustrate(trained):
        seen = [trained.config.max_steps, trained.built.architecture["embed_dim"], trained.model.training]
        seen += [trained.device.type, trained.batch_size, len(trained.data.source), len(trained.evaluations)]
        with open(f"{trained.config.output_dir}/{trained.config.name}/seen-at-the-end.json", "w") as file:
            json.dump(seen, file)

    return Recipe(
        choose_loss,
        open_data,
        lambda config, team: [Length()],
        build,
        lambda config, record, seed: {"caption": read(record)[1]},
        best_metric="length",
        illustrate=illustrate,
        illustrates_evaluations=False,
        own_model=None,
        syncs_batch_norm=False,
    )


def _build_warmer(config: TrainConfig, built: BuiltModel) -> Method:
    temperature = config.temperature * config.items_per_group
    return RECIPES["supcon"].build(config.model_copy(update={"temperature": temperature}), built)


WARMER = replace(RECIPES["supcon"], build=_build_warmer)


class Greys(Dataset):
    def __init__(self, count: int):
        self.count = count

    def __len__(self):
        return self.count

    def __getitem__(self, number):
        return Image.new("RGB", (12, 12), (20 * number,) * 3), ["dark", "dim"] if number < 5 else "light"


class Letters(Tokenizer):
    start, end, unwritten = 0, 1, (0,)

    def fit(self, captions):
        self.letters = "".join(sorted(set("".join(captions))))

    def save(self, folder):
        (folder / "letters.txt").write_text(self.letters)

    def load(self, folder):
        self.letters = (folder / "letters.txt").read_text()

    @property
    def size(self):
        return len(self.letters) + 2

    def encode(self, text):
        return [self.letters.index(letter) + 2 for letter in text if letter in self.letters]

    def decode(self, tokens):
        return "".join(self.letters[token - 2] for token in tokens if token > 1)


def patches(image_size, channels=4):
    return nn.Conv2d(3, channels, image_size[0] // 2, stride=image_size[0] // 2)
