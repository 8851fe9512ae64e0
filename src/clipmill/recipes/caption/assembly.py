"""Putting a captioner together: from options, or from the description that a checkpoint or an export stores."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from PIL import Image
from torch import Tensor, nn

from clipmill.contracts import Json
from clipmill.errors import InputError, did_you_mean, first_line
from clipmill.models.built_model import BuiltModel, Skeleton, as_json, companions_on_disk
from clipmill.models.captioning.parts import Decoder, DecoderSizes, Tokenizer
from clipmill.models.from_open_clip import evaluation_transform
from clipmill.options.import_paths import create, import_object, is_import_path, outside_code, permitted
from clipmill.recipes.caption.beam_search import longest_caption
from clipmill.recipes.caption.captioner import Captioner, as_vectors
from clipmill.recipes.caption.encoders import TowerVectors, blank_encoder, describe_encoder, read_model
from clipmill.recipes.caption.lstm import AttentionLSTM
from clipmill.recipes.caption.options import CaptionOptions
from clipmill.recipes.caption.tokenizers import RowTokenizer, describe_tokenizer, open_tokenizer
from clipmill.recipes.caption.transformer import TransformerDecoder
from clipmill.recipes.caption.vocabulary import WordVocabulary
from clipmill.torch_private import graph_leaves

FORMAT_VERSION = 1
_VERSION_KEY = "clipmill_captioner"
_DECODERS = {"transformer": TransformerDecoder, "lstm": AttentionLSTM}
_PARTS = ("encoder", "decoder", "tokenizer")
# Each size of a text tower: open_clip's name for it, transformers' name, and the size where there is no tower.
_TEXT_SIZES = {
    "width": ("width", "hidden_size", 512),
    "layers": ("layers", "num_hidden_layers", 6),
    "heads": ("heads", "num_attention_heads", 8),
    "context_length": ("context_length", "max_position_embeddings", 77),
}
_SHORTEST_CONTEXT, _LONGEST_CONTEXT = 3, 4096
_GUESSED_VOCABULARY = 50_000


@dataclass(frozen=True)
class BuiltCaptioner(BuiltModel):
    kind = "captioner"
    is_dual_encoder = False

    model: Captioner  # type: ignore[assignment]
    tokenizer: RowTokenizer
    settings: Json  # of the preprocessing
    imports: dict[str, str]  # the import path of each part that has one
    embedding_width: int | None
    notes: dict[str, str]  # lines for the start-up summary

    @property
    def preprocess(self) -> Json:
        return self.settings

    @property
    def transform(self) -> Callable[[Image.Image], Tensor]:
        return evaluation_transform(self.settings)

    def save_companions(self, folder: Path) -> Json:
        if hasattr(self.tokenizer.inner, "save"):
            self.tokenizer.inner.save(folder)
        return as_json(self.architecture)

    def describe(self) -> Json:
        return super().describe() | {"imports": self.imports, "embedding_width": self.embedding_width}


def is_captioner(architecture: Json) -> bool:
    return _VERSION_KEY in architecture


def read_captioner(config: CaptionOptions) -> Json:
    """The architecture that the options ask for. Imports and builds nothing."""
    if config.decoder not in _DECODERS and not is_import_path(config.decoder):
        hint = did_you_mean(config.decoder, _DECODERS)
        raise InputError(f"--decoder {config.decoder} is not {', '.join(_DECODERS)} or an import path.{hint}")
    model = read_model(config)
    sizes = _text_sizes(model)
    context_length = config.force_context_length or sizes["context_length"]
    if not _SHORTEST_CONTEXT <= context_length <= _LONGEST_CONTEXT:
        raise InputError(f"A captioner takes a --force-context-length of {_SHORTEST_CONTEXT} to {_LONGEST_CONTEXT:,}.")
    longest_caption(config, context_length)
    decoder = {"kind": "own" if config.decoder in _DECODERS else "imported", "name": config.decoder.rpartition(":")[2]}
    return as_json(
        {
            _VERSION_KEY: FORMAT_VERSION,
            "encoder": describe_encoder(config, model),
            "decoder": decoder | {"args": config.decoder_args, "sizes": sizes | {"context_length": context_length}},
            "tokenizer": describe_tokenizer(config),
        }
    )


def import_paths(config: CaptionOptions) -> dict[str, str]:
    return {part: path for part in _PARTS if is_import_path(path := getattr(config, part) or "")}


def assemble_captioner(
    architecture: Json,
    encoder: nn.Module,
    tokenizer: Tokenizer,
    imports: Mapping[str, str],
    embedding_width: int | None,
) -> Captioner:
    described, name = architecture["decoder"], imports.get("decoder") or architecture["decoder"]["name"]
    image = _try_encoder(encoder, architecture["encoder"]["size"], imports.get("encoder"))
    sizes = DecoderSizes(tokenizer.size, image.shape[-1], **described["sizes"], embedding_width=embedding_width)
    factory = import_object(name, "--decoder") if "decoder" in imports else _DECODERS[name]
    decoder = create(factory, [sizes], described["args"], "--decoder", name)
    _try_decoder(decoder, sizes, image, name)
    return Captioner(encoder, decoder, tokenizer, sizes.context_length)


def rebuild_captioner(
    description: Json, weights: Mapping[str, Tensor], origin: str, allowed: Sequence[str]
) -> BuiltCaptioner:
    """Imports no path but those that are `allowed`."""
    architecture, width = description["model_cfg"], description["embedding_width"]
    require_known_version(architecture, origin)
    imported = [part for part in _PARTS if architecture[part]["kind"] == "imported"]
    imports = {part: permitted(description["imports"][part], allowed, origin) for part in imported}
    tokenizer = stored_tokenizer(description, imports.get("tokenizer", ""), origin)
    encoder = blank_encoder(architecture["encoder"], imports.get("encoder"))
    model = assemble_captioner(architecture, encoder, tokenizer, imports, width)
    try:
        model.load_state_dict(weights)
    except RuntimeError as error:
        reason = first_line(RuntimeError(str(error).partition("\n")[2]))
        raise InputError(f"The weights in {origin} do not fit its parts; has their code changed? {reason}") from None
    rows = RowTokenizer(tokenizer, model.context_length)
    return BuiltCaptioner(model, rows, architecture, origin, description["preprocess_cfg"], imports, width, {})


def require_known_version(architecture: Json, origin: str) -> None:
    if architecture[_VERSION_KEY] > FORMAT_VERSION:
        raise InputError(f"{origin} was written by a newer clipmill. Upgrade to read it.")


def stored_tokenizer(description: Json, import_path: str, origin: str) -> Tokenizer:
    described = description["model_cfg"]["tokenizer"]
    with companions_on_disk(description["tokenizer_files"], origin) as folder:
        return open_tokenizer(described, import_path or described["name"], folder)


def captioner_skeleton(config: CaptionOptions, device: str) -> Skeleton:
    """To estimate memory, before the vocabulary is known."""

    class Guess(WordVocabulary):
        size = _GUESSED_VOCABULARY

    architecture, imports = read_captioner(config), import_paths(config)
    with torch.device(device):
        encoder = blank_encoder(architecture["encoder"], imports.get("encoder"))
        model = assemble_captioner(architecture, encoder, Guess(), imports, None)
    return Skeleton(model, tuple(architecture["encoder"]["size"]), model.context_length, has_decoder=True)


def _text_sizes(model: Json | None) -> dict[str, int]:
    tower, column = (
        (model["text_cfg"], 0) if model and "text_cfg" in model else ((model or {}).get("text_config", {}), 1)
    )
    return {size: tower.get(names[column]) or names[2] for size, names in _TEXT_SIZES.items()}


def _try_encoder(encoder: nn.Module, size: Sequence[int], import_path: str | None) -> Tensor:
    """Its output for a blank picture. What a library's tower has only for pooling is frozen, as it gets no gradient."""
    with (
        outside_code(f"--encoder {import_path}" if import_path else f"The encoder, at the size {size},"),
        torch.enable_grad(),
    ):
        image = as_vectors(encoder.eval()(torch.zeros(1, 3, *size)))
    encoder.train()
    if isinstance(encoder, TowerVectors):
        used = graph_leaves(image)
        for parameter in encoder.parameters():
            parameter.requires_grad_(parameter in used)
    return image.detach()


@torch.no_grad()
def _try_decoder(decoder: object, sizes: DecoderSizes, image: Tensor, name: str) -> None:
    """A decoder that peeks, or whose steps differ from its training, would train well and then write nonsense."""
    if not isinstance(decoder, Decoder) or not all(hasattr(decoder, part) for part in ("embedding", "head")):
        raise InputError(f"--decoder {name} must give a clipmill.extending.Decoder with an embedding and a head.")
    tokens = torch.tensor([[0, 1], [0, 2]]) % sizes.vocabulary
    image = image.expand(2, -1, -1)
    with outside_code(f"--decoder {name}"):
        logits = decoder.eval().head(decoder(tokens, image).flatten(0, 1)).unflatten(0, tokens.shape)
        picture = decoder.read(image)
        first, cache = decoder.step(tokens[:, 0], picture, {})
        stepped = torch.stack([decoder.head(first), decoder.head(decoder.step(tokens[:, 1], picture, cache)[0])], dim=1)
    decoder.train()
    if logits.shape[2:] != (sizes.vocabulary,):
        raise InputError(f"--decoder {name} gives {list(logits.shape[2:])} logits for {sizes.vocabulary:,} tokens.")
    if not logits.is_meta and not torch.allclose(stepped, logits, rtol=1e-3, atol=1e-4):
        raise InputError(
            f"--decoder {name} gives other states token by token than for whole rows. "
            "Its `forward` must not look at later tokens, and its `step` must agree with it."
        )
