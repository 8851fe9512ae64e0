"""Tiny NaFlex models, images of mixed shapes, and one step's gradients by clipmill and by the models' own libraries."""

import math

import open_clip
import torch
import transformers
from open_clip.loss import ClipLoss, SigLipLoss
from open_clip_train.naflex_data import NaFlexBatchScheduler
from PIL import Image
from timm.data.naflex_transforms import Patchify
from torchvision.transforms.functional import normalize, to_tensor

from clipmill.data.loader import StepLoader, read_rows
from clipmill.distributed import World, join_world
from clipmill.engine.ddp import wrap_in_ddp
from tests.support.gradients import assembled, whole
from tests.support.published import TOWER
from tests.support.samples import TINY_TEXT, encode, pair, pair_shards, picture, tiny_model, word_tokenizer

SHAPES = [(40, 40), (64, 20), (18, 70), (50, 31), (33, 47), (90, 9), (25, 24)]
_TRUNK = {"patch_size": 4, "embed_dim": 16, "depth": 2, "num_heads": 2, "pos_embed_grid_size": [4, 4]}


def mixed_shards(folder, count=100):
    images = {n: {"jpg": encode(picture(n, SHAPES[n % len(SHAPES)]), "JPEG")} for n in range(count)}
    return pair_shards(folder, count, replace={n: pair(n)[1] | image for n, image in images.items()})


def tiny_naflex(folder, name="naflexvit_base_patch16_siglip", pool="map", proj="none", **trunk):
    vision = {"image_size": 16, "image_seq_len": 20, "timm_model_name": name, "timm_pool": pool, "timm_proj": proj}
    return tiny_model(folder, vision | {"timm_model_kwargs": _TRUNK | trunk}, TINY_TEXT | {"layers": 1})


def tiny_siglip2(folder):
    size = word_tokenizer(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, model_max_length=12, padding_side="right")
    tower = TOWER | {"num_hidden_layers": 2}
    text = tower | {"vocab_size": size + 2, "max_position_embeddings": 12}  # SigLIP 2's tokenizer class adds two
    text |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": size - 1}
    config = transformers.Siglip2Config(text_config=text, vision_config=tower | {"patch_size": 4, "num_patches": 16})
    torch.manual_seed(0)
    transformers.Siglip2Model(config).save_pretrained(folder)
    transformers.Siglip2ImageProcessor(patch_size=4, max_num_patches=20).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return f"hf:{folder}"


def loader_of(plan, parts, world):
    return StepLoader(plan.data.source, plan.sampler(world), parts.method.transform, naflex=plan.naflex)


def engine_gradients(cases, steps):
    """Runs on every rank. For each set of options: the image tower's route, and each step's loss and gradients."""
    results = []
    with join_world("cpu") as world:
        for options in cases:
            plan, parts, _ = assembled(options, world)
            loader, grad_cache, found = loader_of(plan, parts, world), parts.update.grad_cache, []
            for step in steps:
                batches = [loader.load((step, rows)).batch for rows in plan.micro_rows_at(step, world.rank)]
                if world.is_distributed and not plan.config.fsdp and not found:
                    wrap_in_ddp(grad_cache, world, batches, step, static_graph=False)
                loss = grad_cache(batches, step)
                found.append((float(loss), {n: whole(p.grad).clone() for n, p in parts.built.model.named_parameters()}))
                parts.built.model.zero_grad()
            results.append((parts.method.summary["image tower"], found))
    return results


def library_gradients(options, steps):
    """The library alone, given the crops and captions that clipmill chooses. It pads to the full sequence length."""
    world, results = World(torch.device("cpu")), []
    plan, parts, _ = assembled(options, world)
    loader, is_transformers = loader_of(plan, parts, world), options["model"].startswith("hf:")
    for step in steps:
        shape, rows = plan.naflex.shape(step), range(plan.batch_size_at(step))
        found = read_rows(loader.source, loader.sampler, step, rows, loader.transform.at_shape(shape).sample)
        grids, texts, _ = zip(*(sample for sample, _ in found), strict=True)
        images = [Image.fromarray(grid.transpose(1, 2).flatten(2, 3).flatten(0, 1).numpy()) for grid in grids]
        model, loss = (_by_transformers if is_transformers else _by_open_clip)(options, images, list(texts), shape)
        loss.backward()
        results.append((loss.item(), {name: parameter.grad for name, parameter in model.named_parameters()}))
    return results


def _by_transformers(options, images, texts, shape):
    folder = options["model"].removeprefix("hf:")
    model, processor = (
        kind.from_pretrained(folder) for kind in (transformers.AutoModel, transformers.AutoImageProcessor)
    )
    tokens = transformers.AutoTokenizer.from_pretrained(folder)(texts, padding="max_length", truncation=True)
    patches = processor(images, do_resize=False, max_num_patches=shape.seq_len, return_tensors="pt")
    return model, model(input_ids=torch.tensor(tokens["input_ids"]), **patches, return_loss=True).loss


def _by_open_clip(options, images, texts, shape):
    start = {"init_logit_scale": math.log(10), "init_logit_bias": -10} if options.get("siglip") else {}
    torch.manual_seed(0)
    model = open_clip.create_model(options["model"], force_naflex_vision=True, force_naflex_patch_interp=True, **start)
    settings, patchify = model.visual.preprocess_cfg, Patchify(shape.patch_size or 4, flatten_patches=False)
    patches = [patchify(normalize(to_tensor(image), settings["mean"], settings["std"])) for image in images]
    batch = NaFlexBatchScheduler._collate_patch_dicts(patches, shape.seq_len)
    outputs = model(batch, open_clip.get_tokenizer(options["model"])(texts))
    return model, (SigLipLoss() if options.get("siglip") else ClipLoss())(*outputs)
