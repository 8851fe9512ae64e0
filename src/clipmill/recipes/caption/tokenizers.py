"""A captioner's tokenizer, from any source, and the rows of tokens that it trains on."""

import json
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import open_clip
import torch
from torch import Tensor

from clipmill.contracts import Batch, Json
from clipmill.data.tokenization import LibraryTokenizer
from clipmill.errors import InputError
from clipmill.losses.token_loss import next_tokens
from clipmill.models.captioning.parts import Tokenizer
from clipmill.models.from_open_clip import open_clip_errors
from clipmill.models.transformers_files import transformers_errors
from clipmill.options.import_paths import create, import_object, is_import_path, outside_code
from clipmill.recipes.caption.options import CaptionOptions
from clipmill.recipes.caption.vocabulary import WordVocabulary

PADDING = -1
_MAX_REMEMBERED_WORDS = 500_000


def describe_tokenizer(config: CaptionOptions) -> Json:
    """Its part of the architecture. A name leaves its folder out, so that files may move."""
    name = config.tokenizer or "words"
    if name == "words" or is_import_path(name):
        kind = "words" if name == "words" else "imported"
        return {"kind": kind, "name": name.rpartition(":")[2], "args": config.tokenizer_args}
    if config.tokenizer_args:
        raise InputError(f"--tokenizer-args does not apply to --tokenizer {name}. Remove it.")
    is_open_clips = name.startswith(("local-dir:", "hf-hub:")) or name in open_clip.list_models()
    return {"kind": "open_clip" if is_open_clips else "transformers", "name": os.path.basename(name), "args": {}}


def open_tokenizer(described: Json, name: str, saved: Path | None, cache_dir: str | None = None) -> Tokenizer:
    """As `--tokenizer` gives its `name`; or as it was `saved`, and then only an import path is still needed."""
    if described["kind"] == "open_clip":
        return _OpenClipTokenizer(f"local-dir:{saved}" if saved else name, cache_dir)
    if described["kind"] == "transformers":
        return _TransformersTokenizer(str(saved or name), cache_dir)
    factory = WordVocabulary if described["kind"] == "words" else import_object(name, "--tokenizer")
    tokenizer = create(factory, (), described["args"], "--tokenizer", name)
    learning = ("fit", "save", "load") if hasattr(tokenizer, "fit") else ()
    # By `dir`, because a size may be unknown until it has learned.
    if lacking := [
        each for each in ("size", "start", "end", "encode", "decode", *learning) if each not in dir(tokenizer)
    ]:
        raise InputError(f"--tokenizer {name} lacks {', '.join(lacking)}. See clipmill.extending.Tokenizer.")
    if saved and hasattr(tokenizer, "load"):
        with outside_code(f"Loading --tokenizer {name}"):
            tokenizer.load(saved)
    return tokenizer


@dataclass(frozen=True)
class RowTokenizer:
    """From texts to rows of the start, the caption, the end and `PADDING`."""

    inner: Tokenizer
    context_length: int

    def __call__(self, texts: str | Sequence[str]) -> Tensor:
        """A caption that is cut gets no end, or the model would learn to stop in the middle of a sentence."""
        inner, length = self.inner, self.context_length
        rows = [
            [inner.start, *inner.encode(text), inner.end][:length]
            for text in ([texts] if isinstance(texts, str) else texts)
        ]
        return torch.tensor([row + [PADDING] * (length - len(row)) for row in rows], dtype=torch.int64)

    def decode(self, tokens: Sequence[int]) -> str:
        """On one line."""
        return " ".join(self.inner.decode(tokens).split())


def teacher_forcing(rows: Tensor) -> Batch:
    """The decoder's `inputs`, as wide as the longest caption; the real `targets`; and their flat `places`."""
    rows = rows[:, : int((rows != PADDING).sum(1).max())]
    return {"inputs": rows[:, :-1].clamp(min=0), **next_tokens(rows[:, 1:], rows[:, 1:] != PADDING)}


class WrappedTokenizer:
    def __init__(self, inner: LibraryTokenizer, size: int, name: str) -> None:
        def first_of(*kinds: str) -> int:
            for kind in kinds:
                if (token := getattr(inner, f"{kind}_token_id", None)) is not None:
                    return token
            raise InputError(f"--tokenizer {name} has no token that ends a text. Choose another.")

        self._inner, self.size = inner, size
        self.start, self.end = first_of("bos", "cls", "eos", "sep"), first_of("eos", "sep")
        self.unwritten = list(inner.all_special_ids)

    def encode(self, text: str) -> list[int]:
        tokens = self._inner.encode(text, add_special_tokens=False)
        return [token for token in tokens if token not in (self.start, self.end)]  # a caption may spell one out

    def decode(self, tokens: Sequence[int]) -> str:
        return self._inner.decode(list(tokens), skip_special_tokens=True)


class _OpenClipTokenizer(WrappedTokenizer):
    def __init__(self, name: str, cache_dir: str | None) -> None:
        with open_clip_errors(name):
            self._settings = open_clip.get_model_config(name)["text_cfg"]
            if (self._settings.get("tokenizer_kwargs") or {}).get("trust_remote_code"):
                raise InputError("That tokenizer would run code from its own files. Plug it in by an import path.")
            inner = open_clip.get_tokenizer(name, cache_dir=cache_dir)
        super().__init__(inner, inner.vocab_size, name)
        self._first_cache = dict(getattr(inner, "cache", {}))

    def encode(self, text: str) -> list[int]:
        if len(getattr(self._inner, "cache", ())) > _MAX_REMEMBERED_WORDS:  # it would keep every word that it meets
            self._inner.cache = dict(self._first_cache)
        return super().encode(text)

    def save(self, folder: Path) -> None:
        moved = self._inner.save_pretrained(str(folder)) if hasattr(self._inner, "save_pretrained") else None
        settings = {"model_cfg": {"text_cfg": self._settings | (moved or {})}}
        (folder / "open_clip_config.json").write_text(json.dumps(settings))


class _TransformersTokenizer(WrappedTokenizer):
    def __init__(self, name: str, cache_dir: str | None) -> None:
        with transformers_errors(f"with --tokenizer {name}") as transformers:
            inner = transformers.AutoTokenizer.from_pretrained(name, cache_dir=cache_dir, trust_remote_code=False)
        inner.model_max_length = 1 << 30  # rows are cut later, and its warning would be wrong
        super().__init__(inner, len(inner), name)

    def save(self, folder: Path) -> None:
        self._inner.save_pretrained(folder)
