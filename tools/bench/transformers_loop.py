"""The best plain training loop for a transformers CLIP or SigLIP: fused AdamW, dynamic padding, gradient caching."""

import argparse
from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F
import transformers
import webdataset
from torch import Tensor
from torchvision import transforms

MicroBatch = tuple[Tensor, dict[str, Tensor]]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser()
    for name in ("model", "train-data", "device", "precision"):
        parser.add_argument(f"--{name}")
    for name in ("batch-size", "accum-freq", "workers", "log-every-n-steps", "unfreeze-blocks"):
        parser.add_argument(f"--{name}", type=int)
    parser.add_argument("--lock-text", action="store_true")
    parser.add_argument("--torchcompile", action="store_true")
    return parser.parse_known_args()[0]


def micro_batches(arguments: argparse.Namespace, name: str, *, is_siglip: bool) -> Iterator[MicroBatch]:
    processor, tokenizer = (
        transformers.AutoImageProcessor.from_pretrained(name),
        transformers.AutoTokenizer.from_pretrained(name),
    )
    crop = transforms.RandomResizedCrop(224, (0.9, 1.0), interpolation=transforms.InterpolationMode.BICUBIC)
    normalize = transforms.Normalize(processor.image_mean, processor.image_std)
    transform = transforms.Compose([crop, transforms.ToTensor(), normalize])
    padding = "max_length" if is_siglip else "longest"  # SigLIP attends to its padding

    def collate(samples: list[tuple[Tensor, str]]) -> MicroBatch:
        images, texts = zip(*samples, strict=True)
        return torch.stack(images), dict(tokenizer(list(texts), padding=padding, truncation=True, return_tensors="pt"))

    data = webdataset.WebDataset(arguments.train_data, resampled=True, shardshuffle=False)
    data = data.decode("pilrgb").to_tuple("jpg", "txt").map_tuple(transform, None)
    is_cuda = arguments.device == "cuda"
    loader = torch.utils.data.DataLoader(
        data, arguments.batch_size, num_workers=arguments.workers, collate_fn=collate, pin_memory=is_cuda
    )
    for images, tokens in loader:
        yield images.to(arguments.device), {key: each.to(arguments.device) for key, each in tokens.items()}


def freeze(model: transformers.PreTrainedModel, arguments: argparse.Namespace) -> None:
    model.text_model.requires_grad_(not arguments.lock_text)
    if arguments.unfreeze_blocks:
        model.vision_model.embeddings.requires_grad_(False)
        model.vision_model.encoder.layers[: -arguments.unfreeze_blocks].requires_grad_(False)


def dense_loss(model: transformers.PreTrainedModel, images: Tensor, texts: Tensor, *, is_siglip: bool) -> Tensor:
    logits = model.logit_scale.exp() * images @ texts.T
    if is_siglip:
        signs = 2 * torch.eye(len(logits), device=logits.device) - 1
        return -F.logsigmoid(signs * (logits + model.logit_bias)).sum() / len(logits)
    labels = torch.arange(len(logits), device=logits.device)
    return (F.cross_entropy(logits, labels) + F.cross_entropy(logits.T, labels)) / 2


def main() -> None:
    arguments = parse_arguments()
    name = arguments.model.removeprefix("hf:")
    model = transformers.AutoModel.from_pretrained(name).to(arguments.device).train()
    is_siglip = model.config.model_type == "siglip"
    freeze(model, arguments)
    if arguments.torchcompile:
        model.vision_model.compile()
        model.text_model.compile(dynamic=True)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-6, fused=True)

    def embed(encode: Callable[..., transformers.utils.ModelOutput], **inputs: Tensor) -> Tensor:
        with torch.autocast(arguments.device, torch.bfloat16, enabled=arguments.precision != "fp32"):
            return F.normalize(encode(**inputs).pooler_output.float(), dim=-1)

    def towers(batch: MicroBatch, *, with_text: bool = True) -> list[Tensor]:
        images = embed(model.get_image_features, pixel_values=batch[0])
        return [images, embed(model.get_text_features, **batch[1])] if with_text else [images]

    data = micro_batches(arguments, name, is_siglip=is_siglip)
    for step in range(1, 1_000_000):
        batches = [next(data) for _ in range(arguments.accum_freq)]
        if len(batches) == 1:
            loss = dense_loss(model, *towers(batches[0]), is_siglip=is_siglip)
            loss.backward()
        else:  # as in sentence-transformers' cached losses, except that a locked tower is not run again
            with torch.no_grad():
                cached = [torch.cat(parts).requires_grad_() for parts in zip(*map(towers, batches), strict=True)]
            loss = dense_loss(model, *cached, is_siglip=is_siglip)
            loss.backward()
            gradients = [each.grad.split(arguments.batch_size) for each in cached if each.grad is not None]
            for batch, *own in zip(batches, *gradients, strict=True):
                features = towers(batch, with_text=not arguments.lock_text)
                torch.autograd.backward(features, own[: len(features)])
        optimizer.step()
        optimizer.zero_grad()
        if step % arguments.log_every_n_steps == 0:
            print(f"step {step}/ loss {loss.item():.4f}", flush=True)


if __name__ == "__main__":
    main()
