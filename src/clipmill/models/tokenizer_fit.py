"""Making a text tower and its tokenizer agree: on the vocabulary, the token that is pooled, and upper case."""

from typing import TYPE_CHECKING

import open_clip
from open_clip.tokenizer import HFTokenizer, SimpleTokenizer

from clipmill.contracts import Json
from clipmill.terminal import log
from clipmill.towers.tower import LibraryModule

if TYPE_CHECKING:
    from transformers import PreTrainedModel, PreTrainedTokenizerBase

# transformers takes this `eos_token_id` of old CLIP configurations to mean "the highest token of each text".
_LEGACY_END = 2
_NO_END = "The text tower pools at a text's end token, but the tokenizer appends none. Use the model's own tokenizer."


def pools_at_end_token(tower: "PreTrainedModel") -> bool:
    return tower.config.model_type == "clip_text_model" or hasattr(tower, "eos_token_id")


def pools_at_highest_token(tower: "PreTrainedModel") -> bool:
    return tower.config.model_type == "clip_text_model" and tower.config.eos_token_id == _LEGACY_END


def fit_transformers_pooling(tower: "PreTrainedModel", tokenizer: "PreTrainedTokenizerBase") -> str | None:
    """Make CLIP's tower pool at the tokenizer's end token. Returns the objection, if the two cannot be fitted."""
    if not pools_at_end_token(tower):
        return None
    end, configured = _end_token(tokenizer), tower.config.eos_token_id
    if end is None:
        return _NO_END
    if end == (len(tokenizer) - 1 if pools_at_highest_token(tower) else configured):
        return None
    if end == _LEGACY_END and tower.config.model_type == "clip_text_model":
        return (
            f"transformers' CLIP cannot pool at an end token with the number {end}: it takes each text's highest "
            "token instead. Use a tokenizer that numbers it otherwise."
        )
    log.info(f"note: the model's eos_token_id is {configured}, but texts are pooled at their end token, {end}.")
    for holder in (tower.config, *tower.modules()):
        if hasattr(holder, "eos_token_id"):
            holder.eos_token_id = end
    return None


def fit_open_clip_pooling(model: LibraryModule, tokenizer: LibraryModule) -> str | None:
    """The same for `argmax` pooling, which finds the end token only while that is the highest."""
    text: LibraryModule = getattr(model, "text", model)
    if not hasattr(text, "token_embedding") or not isinstance(tokenizer, HFTokenizer | SimpleTokenizer):
        return None
    if isinstance(tokenizer, HFTokenizer):
        numbers, end = set(tokenizer.tokenizer.get_vocab().values()), _end_token(tokenizer.tokenizer)
    else:
        numbers, end = set(tokenizer.decoder), tokenizer.eot_token_id
    # Published tokenizers have special tokens that their models lack, and that no caption holds.
    used = numbers.difference(tokenizer.all_special_ids) | {end or 0}
    if max(used) >= (known := text.token_embedding.num_embeddings):
        cure = "Use the model's own tokenizer, or raise vocab_size in its text_cfg"
        return f"The tokenizer has {len(numbers):,} tokens, and the text tower {known:,}. {cure}."
    kind, end_name = _pooling_attributes(text)
    if getattr(text, kind, None) != "argmax" or getattr(text, "cls_emb", None) is not None:
        return None
    if end is None:
        return _NO_END
    if end != max(numbers):
        log.info(f"note: the tokenizer's end token, {end}, is not its highest. Texts are pooled there, not by argmax.")
        setattr(text, kind, "eos")
        setattr(text, end_name, end)
    return None


def open_clip_pooling(model: LibraryModule) -> Json:
    """The keys of `text_cfg` with which open_clip pools as this model does."""
    text = getattr(model, "text", model)
    kind, end = (getattr(text, name, None) for name in _pooling_attributes(text))
    return {"pool_type": kind, "eos_id": end} if kind == "eos" else {}


def with_trained_case(tokenizer: "PreTrainedTokenizerBase", tower: "PreTrainedModel") -> "PreTrainedTokenizerBase":
    """SigLIP models know only lower case, but SigLIP 2 comes with Gemma's tokenizer, which ignores `do_lower_case`."""
    import tokenizers.normalizers
    import transformers

    wants_lower = tokenizer.init_kwargs.get("do_lower_case", tower.config.model_type.startswith("siglip"))
    backend = getattr(tokenizer, "backend_tokenizer", None)
    if not wants_lower or backend is None or (backend.normalizer and backend.normalizer.normalize_str("A").islower()):
        return tokenizer
    steps = [tokenizers.normalizers.Lowercase(), *([backend.normalizer] if backend.normalizer else [])]
    # Of the general class, because a model's own class drops the normalizer that its files state.
    lowering = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        model_input_names=tokenizer.model_input_names,
        model_max_length=tokenizer.model_max_length,
        padding_side="right",
        **tokenizer.special_tokens_map,
    )
    lowering.backend_tokenizer.normalizer = tokenizers.normalizers.Sequence(steps)
    return lowering


def _end_token(tokenizer: "PreTrainedTokenizerBase") -> int | None:
    """What it really appends, whatever its settings call that."""
    empty, word = tokenizer(["", "a"])["input_ids"]
    return word[-1] if empty[-1:] == word[-1:] and word and word.count(word[-1]) == 1 else None


def _pooling_attributes(text: LibraryModule) -> tuple[str, str]:
    return ("text_pool_type", "text_eos_id") if isinstance(text, open_clip.CLIP) else ("pool_type", "eos_id")
