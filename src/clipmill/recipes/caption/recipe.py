"""Teacher forcing: the decoder predicts each token of a caption from the picture and the tokens before it."""

import math
from collections.abc import Sequence
from functools import partial

from torch import Tensor, nn

from clipmill.contracts import Batch, Objective, Outputs
from clipmill.data.augment import Augment
from clipmill.data.pair_transform import PairTransform, describe_pair
from clipmill.data.split import split_pairs
from clipmill.data.training_data import TrainingData, open_training_data
from clipmill.engine.optimizers import decay_groups, with_lr_scales
from clipmill.evaluation.task import RunEvaluation
from clipmill.losses.token_loss import token_losses, usual_chunk
from clipmill.models.built_model import BuiltModel
from clipmill.recipes.caption.assembly import BuiltCaptioner, captioner_skeleton, read_captioner
from clipmill.recipes.caption.caption_demo import CAPTION_DEMO
from clipmill.recipes.caption.caption_task import CAPTION_SCORES, CaptionTask
from clipmill.recipes.caption.captioner import Captioner
from clipmill.recipes.caption.initial_model import start_captioner
from clipmill.recipes.caption.options import CaptionOptions
from clipmill.recipes.caption.tokenizers import teacher_forcing
from clipmill.recipes.caption.vocabulary import VOCABULARY, WordVocabulary
from clipmill.recipes.caption.written_captions import written_captions
from clipmill.recipes.recipe import Method, OwnModel, Recipe
from clipmill.recipes.shared.adapt import count_trainable
from clipmill.sources.captioned_images import CaptionedImages, open_captioned
from clipmill.sources.pair_reader import PairReader
from clipmill.sources.records import Team
from clipmill.towers.adapters import stack_images
from clipmill.towers.freeze import freeze_and_adapt
from clipmill.towers.frozen_part import FrozenPart
from clipmill.towers.normalize import Normalize
from clipmill.towers.tower import compile_module


class Captioning(Objective):
    has_joint_loss = False

    def __init__(self, model: Captioner, normalize: Normalize, smoothing: float, chunk: int) -> None:
        super().__init__()
        self.model, self.normalize = model, normalize
        self._losses = partial(token_losses, chunk=chunk, smoothing=smoothing)
        self.encode = FrozenPart("image", "locked encoder", model.visual, stack_images, self._encode)

    def counts(self, batch: Batch) -> dict[str, Tensor]:
        return {"caption": batch["targets"].new_full((), len(batch["targets"]))}

    def forward(self, batch: Batch) -> Outputs:
        states = self.model.text_decoder(batch["inputs"], self.encode(batch)).flatten(0, 1)
        losses = self._losses(self.model.text_decoder.head, states.index_select(0, batch["places"]), batch["targets"])
        return Outputs({}, {"caption": losses.sum()})

    def sharding_units(self) -> Sequence[nn.Module]:
        return self.model.sharding_units()

    def _encode(self, batch: Batch) -> Tensor:
        return self.model.encode_image(self.normalize(batch["images"]))


def _open_evaluations(config: CaptionOptions, team: Team) -> list[RunEvaluation]:
    return [_validation(open_captioned(config.val_data, config, team), config)] if config.val_data else []


def _hold_out(config: CaptionOptions, data: TrainingData, team: Team) -> tuple[TrainingData, RunEvaluation]:
    rest, held_out = split_pairs(config, data, team)
    return rest, _validation(held_out, config)


def _validation(data: CaptionedImages, config: CaptionOptions) -> RunEvaluation:
    names = {name: f"val_{name}" for name in CAPTION_SCORES}
    return RunEvaluation(CaptionTask(data, config), config, config.val_frequency, names)


def _build(config: CaptionOptions, built: BuiltModel) -> Method:
    assert isinstance(built, BuiltCaptioner)
    model, tokenizer = built.model, built.tokenizer
    encoder_lr, decoder_lr = (config.lr if rate is None else rate for rate in (config.encoder_lr, config.decoder_lr))
    of_encoder = config.model_copy(update={"image_lr": config.encoder_lr})
    trainable = freeze_and_adapt(model, built.stock_towers(), of_encoder)
    decoder_scale = decoder_lr / config.lr if config.lr else 1
    scales = trainable.lr_scales | dict.fromkeys(model.text_decoder.parameters(), decoder_scale)
    if config.torchcompile:
        compile_module(model.visual, config, dynamic=None)
        compile_module(model.text_decoder, config, dynamic=True)
    size = tokenizer.inner.size
    chunk = config.caption_loss_chunk_size or usual_chunk(size)
    is_frozen = not any(parameter.requires_grad for parameter in model.visual.parameters())
    summary = {
        "encoder": f"{config.encoder or config.vision_model or 'the image tower'}; "
        + ("frozen" if is_frozen else f"lr {encoder_lr:g}"),
        "decoder": f"{config.decoder}, {sum(p.numel() for p in model.text_decoder.parameters()):,} parameters; "
        f"lr {decoder_lr:g}",
        "trainable": count_trainable(list(model.parameters()), config.lora_rank),
    }
    objective = Captioning(model, Normalize(built.preprocess), config.label_smoothing, chunk)
    return Method(
        objective=objective,
        transform=PairTransform(
            Augment(config.aug_cfg, built.preprocess),
            PairReader.from_options(config, built.preprocess["size"]),
            tokenizer,
            teacher_forcing,
            objective.encode.collate,
        ),
        parameter_groups=with_lr_scales(decay_groups(model, config.wd, config.wd_exclude), scales),
        chance_loss=lambda batch_size: math.log(size),
        summary=summary | built.notes,
        side_files={VOCABULARY: tokenizer.inner.as_json()} if isinstance(tokenizer.inner, WordVocabulary) else {},
        # The code of an imported encoder may change while its weights stay.
        frozen_parts=[objective.encode] if is_frozen and not config.encoder else [],
    )


RECIPE = Recipe(
    lambda config, architecture: "caption",
    open_training_data,
    _open_evaluations,
    _build,
    describe_pair,
    best_metric="val_loss",
    illustrate=written_captions,
    illustrates_evaluations=True,
    own_model=OwnModel(read_captioner, captioner_skeleton, start_captioner),
    syncs_batch_norm=True,
    options=CaptionOptions,
    demo=CAPTION_DEMO,
    hold_out=_hold_out,
    has_joint_loss=False,
)
