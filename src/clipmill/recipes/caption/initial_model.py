"""The captioner that a launch starts with: its tokenizer, word vectors and earlier weights."""

import os
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from clipmill.checkpoint.discovery import ALONE, open_named
from clipmill.contracts import Json
from clipmill.errors import InputError, listing
from clipmill.models.built_model import as_json, companions_on_disk, files_as_tensors
from clipmill.models.captioning.parts import Tokenizer
from clipmill.models.resize import Change, judge_saved_text, resize_weights
from clipmill.models.weights import read_tensors
from clipmill.options.import_paths import outside_code
from clipmill.parallel import usable_cores
from clipmill.recipes.caption.assembly import (
    BuiltCaptioner,
    assemble_captioner,
    import_paths,
    is_captioner,
    read_captioner,
    require_known_version,
    stored_tokenizer,
)
from clipmill.recipes.caption.caption_sample import sample_captions
from clipmill.recipes.caption.captioner import Captioner
from clipmill.recipes.caption.captioner_format import DESCRIPTION, read_captioner_folder
from clipmill.recipes.caption.encoders import open_encoder
from clipmill.recipes.caption.options import EXPORTED_WEIGHTS, CaptionOptions
from clipmill.recipes.caption.tokenizers import RowTokenizer, open_tokenizer
from clipmill.recipes.caption.vocabulary import WordVocabulary
from clipmill.recipes.caption.word_vectors import WordVectors, read_word_vectors
from clipmill.recipes.recipe import Beginning
from clipmill.sources.captions import Captions
from clipmill.sources.records import Chain
from clipmill.storage.files import on_disk
from clipmill.storage.urls import place_of
from clipmill.terminal import log
from clipmill.towers.tower import LibraryModule

_CAPTIONS_TO_JUDGE_BY = 1000
_CHARACTERS_TO_JUDGE_BY = 10_000
_NOTABLE_SHARE = 0.1


class _Earlier(NamedTuple):
    """A model that was trained before."""

    origin: str
    description: Json  # empty for bare weights
    weights: Mapping[str, Tensor]

    @property
    def is_captioner(self) -> bool:
        return "logit_scale" not in self.weights and any(name.startswith("text_decoder.") for name in self.weights)


def start_captioner(config: CaptionOptions, beginning: Beginning) -> BuiltCaptioner:
    architecture, imports = read_captioner(config), import_paths(config)
    if config.word_vectors and not beginning.stored and not place_of(config.word_vectors).is_file():
        raise InputError(f"There is no file of word vectors at {config.word_vectors}.")
    weights = None if beginning.stored else beginning.weights or config.pretrained
    found = _open_earlier(weights or "", architecture)
    earlier, inherited = found if found.is_captioner else None, beginning.stored or found.description
    encoder = open_encoder(
        config,
        architecture["encoder"],
        None if earlier else weights,
        replaced=bool(beginning.stored or earlier),
        has_logit_bias="logit_bias" in found.weights,
    )

    vectors, notes = None, {}
    if beginning.stored:
        tokenizer = stored_tokenizer(beginning.stored, imports.get("tokenizer", ""), "The checkpoint")
        notes["vocabulary"] = f"{tokenizer.size:,} tokens, the checkpoint's"
    else:
        tokenizer, notes["vocabulary"] = _new_tokenizer(config, architecture, beginning, earlier)
        words = _whole_words(tokenizer) if config.word_vectors else {}
        vectors = beginning.world.on_main(lambda: _read_vectors(config.word_vectors, words))
    width = vectors.width if vectors else inherited.get("embedding_width")
    model = assemble_captioner(architecture, encoder.module, tokenizer, imports, width)
    if vectors:
        notes["word vectors"] = _start_embeddings(model, vectors, words)
    if earlier:
        change = Change(inherited.get("preprocess_cfg", {}).get("size"), config.keep_text_positions)
        judge_saved_text(model, earlier.weights, change)
        earlier = earlier._replace(weights=resize_weights(model, earlier.weights, change))
        _load_earlier(model, earlier, can_grow=isinstance(tokenizer, WordVocabulary) and bool(inherited))

    typed = {key: getattr(config, f"image_{key}") for key in ("mean", "std", "interpolation", "resize_mode")}
    preprocess = encoder.preprocess | inherited.get("preprocess_cfg", {}) | {k: v for k, v in typed.items() if v}
    preprocess = as_json(preprocess | {"size": architecture["encoder"]["size"]})
    origin = earlier.origin if earlier else encoder.weights and f"the encoder's from {encoder.weights}"
    rows = RowTokenizer(tokenizer, model.context_length)
    return BuiltCaptioner(model, rows, architecture, origin, preprocess, imports, width, notes)


def _open_earlier(path: str, architecture: Json) -> _Earlier:
    """Empty for a tag."""
    if os.path.basename(path) == EXPORTED_WEIGHTS and Path(path).with_name(DESCRIPTION).is_file():
        return _Earlier(os.path.dirname(path), *read_captioner_folder(Path(path).parent))
    if not place_of(path).is_file():
        return _Earlier(path, {}, {})
    if checkpoint := open_named(place_of(path), ALONE, to_resume=False):
        stored = checkpoint.facts.model["model_cfg"]
        if is_captioner(stored):
            require_known_version(stored, path)
        if bool(stored.get("encoder", stored).get("quick_gelu")) != bool(architecture["encoder"].get("quick_gelu")):
            log.warning(f"The weights in {path} were trained with another activation. Check --force-quick-gelu.")
        return _Earlier(path, checkpoint.facts.model, checkpoint.contents["state_dict"])
    if (bare := _Earlier(path, {}, read_tensors(path))).is_captioner:
        log.warning(f"{path} comes without its vocabulary, so it fits only the same captions and tokenizer.")
    return bare


def _new_tokenizer(
    config: CaptionOptions, architecture: Json, beginning: Beginning, earlier: _Earlier | None
) -> tuple[Tokenizer, str]:
    """And a line about it. An earlier captioner's stays, though a vocabulary of words takes in the new ones."""
    described, name, world = architecture["tokenizer"], config.tokenizer or "words", beginning.world
    if earlier and earlier.description:
        before = earlier.description["model_cfg"]["tokenizer"]
        if (before["kind"], before["name"]) != (described["kind"], described["name"]):
            raise InputError(f"{earlier.origin} was trained with --tokenizer {before['name']}, not {name}. Pass that.")
        with companions_on_disk(earlier.description["tokenizer_files"], earlier.origin) as folder:
            tokenizer: LibraryModule = open_tokenizer(described, name, folder)
        learns = isinstance(tokenizer, WordVocabulary)
    else:
        tokenizer = open_tokenizer(described, name, None, config.cache_dir)
        learns = hasattr(tokenizer, "fit")

    source, most = beginning.data.source, config.vocabulary_samples if learns else _CAPTIONS_TO_JUDGE_BY
    parts = source.parts if isinstance(source, Chain) else [source]
    captions = sample_captions(parts, Captions.from_options(config), most, world, min(config.workers, usable_cores()))
    if not captions:
        raise InputError("None of the samples that were tried has a caption. `clipmill inspect` says why.")

    def learn() -> dict[str, Tensor]:
        with outside_code(f"Fitting --tokenizer {name}"), tempfile.TemporaryDirectory() as scratch:
            tokenizer.fit(captions)
            tokenizer.save(Path(scratch))
            return files_as_tensors(Path(scratch))

    if learns:  # on one rank, since it may draw random numbers
        with companions_on_disk(world.on_main(learn), name) as folder:
            tokenizer = open_tokenizer(described, name, folder)
    origin = f"from {len(captions):,} captions" if learns else f"of {name}"
    if learns and most < len(source):
        origin += " (--vocabulary-samples)"
    fit = _judge(tokenizer, captions, architecture["decoder"]["sizes"]["context_length"], name)
    return tokenizer, f"{tokenizer.size:,} tokens {origin}; {fit}"


def _judge(tokenizer: Tokenizer, captions: list[str], context_length: int, name: str) -> str:
    """How much of the captions the tokenizer loses."""
    with outside_code(f"--tokenizer {name}"):
        rows = [
            tokenizer.encode(text[:_CHARACTERS_TO_JUDGE_BY])
            for text in captions[:: -(-len(captions) // _CAPTIONS_TO_JUDGE_BY)]
        ]
    tokens, unwritten = [token for row in rows for token in row], set(getattr(tokenizer, "unwritten", ()))
    for token in (tokenizer.start, tokenizer.end, *tokens):
        if not isinstance(token, int) or not 0 <= token < tokenizer.size:
            raise InputError(f"--tokenizer {name} gives the token {token!r}, and its size is {tokenizer.size:,}.")
    unknown = sum(token in unwritten for token in tokens) / max(1, len(tokens))
    cut = sum(len(row) + 2 > context_length for row in rows) / len(rows)
    if unknown > _NOTABLE_SHARE:
        cure = "Lower min_frequency or raise max_words in --tokenizer-args" if name == "words" else "Choose another"
        log.warning(f"The tokenizer does not know {unknown:.0%} of the words in the captions. {cure}.")
    if cut > _NOTABLE_SHARE:
        log.warning(f"{cut:.0%} of the captions are cut at {context_length} tokens. Raise --force-context-length.")
    return f"in a sample, {unknown:.1%} of the words are unknown and {cut:.1%} of the captions are cut"


def _whole_words(tokenizer: Tokenizer) -> dict[int, str]:
    """The tokens that are a word by themselves."""
    spelled = ((token, tokenizer.decode([token])) for token in range(tokenizer.size))
    return {token: text.strip() for token, text in spelled if text.strip() and tokenizer.encode(text) == [token]}


def _read_vectors(path: str | None, words: Mapping[int, str]) -> WordVectors | None:
    if path is None:
        return None
    with on_disk(path) as file:
        vectors = read_word_vectors(file, set(words.values()))
    if not vectors.found:
        examples = ", ".join(list(words.values())[:5])
        raise InputError(f"{path} has none of the vocabulary's words, such as {examples}. Check its language.")
    return vectors


@torch.no_grad()
def _start_embeddings(model: Captioner, vectors: WordVectors, words: Mapping[int, str]) -> str:
    """Returns a line about the coverage. Other tokens start as random vectors of the same spread."""
    table = model.text_decoder.embedding.weight
    if table.shape[1] != vectors.width:
        raise InputError(
            f"The word vectors have {vectors.width} numbers, and the decoder's embeddings {table.shape[1]}. "
            "A decoder must make them `sizes.embedding_width` wide."
        )
    covered = [token for token, word in words.items() if word in vectors.found]
    rows = torch.stack([torch.from_numpy(vectors.found[words[token]]) for token in covered])
    table.normal_(std=float(rows.square().mean().sqrt()))[covered] = rows
    lacking = [word for word in words.values() if word not in vectors.found]
    examples = f"; none for {', '.join(lacking[:5])}" if lacking else ""
    if len(lacking) > 5:
        examples += " and others"
    coverage = f"{len(covered):,} of {len(words):,} words ({len(covered) / len(words):.1%})"
    return f"{vectors.width} wide, for {coverage}{examples}"


@torch.no_grad()
def _load_earlier(model: Captioner, earlier: _Earlier, *, can_grow: bool) -> None:
    """If the vocabulary has grown, the rows of its new words stay as they are."""
    own, size = model.state_dict(), model.text_decoder.embedding.num_embeddings

    def fits(ours: Tensor, theirs: Tensor) -> bool:
        has_grown = can_grow and ours.shape[:1] == (size,) and theirs.shape < ours.shape
        return theirs.shape == ours.shape or (has_grown and theirs.shape[1:] == ours.shape[1:])

    problems = [f"missing: {name}" for name in own if name not in earlier.weights]
    for name, theirs in earlier.weights.items():
        if name not in own or not fits(own[name], theirs):
            problems.append(
                f"{name} is {list(theirs.shape)}, and here {list(own[name].shape) if name in own else 'absent'}"
            )
    if problems:
        raise InputError(
            f"The weights in {earlier.origin} are another captioner's. Check the model, --decoder and --decoder-args:"
            + listing(problems, 3)
        )
    for name, theirs in earlier.weights.items():
        (own[name][: len(theirs)] if theirs.ndim else own[name]).copy_(theirs)
