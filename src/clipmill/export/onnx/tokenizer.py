"""A model's tokenizer for the `tokenizers` library alone, with its text cleaning, truncation and padding."""

import json
import string
from collections import defaultdict
from collections.abc import Callable, Iterable

import ftfy
from ftfy import chardata
from open_clip.tokenizer import HFTokenizer, SimpleTokenizer, get_clean_fn
from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, pre_tokenizers, processors
from tokenizers.normalizers import Normalizer, Replace

from clipmill.errors import InputError
from clipmill.towers.tower import LibraryModule
from clipmill.towers.transformers_towers import TransformersTokenizer


def standalone_tokenizer(tokenizer: LibraryModule) -> Tokenizer:
    if isinstance(tokenizer, TransformersTokenizer):
        converted, padding = _from_transformers(tokenizer.inner), tokenizer.inner.pad_token_id
    elif isinstance(tokenizer, SimpleTokenizer):
        converted, padding = _with_cleaning(_clip_bpe(tokenizer), tokenizer.clean_fn), 0
    elif isinstance(tokenizer, HFTokenizer):
        converted = _with_cleaning(_from_transformers(tokenizer.tokenizer), tokenizer.clean_fn)
        padding = tokenizer.pad_token_id
        if tokenizer.strip_sep_token:
            converted.post_processor = _between(converted, tokenizer.sot_token_id, padding)
    else:
        raise _no_equivalent(tokenizer)
    converted.enable_truncation(tokenizer.context_length)
    converted.enable_padding(length=tokenizer.context_length, pad_id=padding, pad_token=converted.id_to_token(padding))
    return converted


def _no_equivalent(tokenizer: object) -> InputError:
    return InputError(
        f"A tokenizer.json cannot express this model's {type(tokenizer).__name__}. Export in another --format."
    )


def _from_transformers(tokenizer: LibraryModule) -> Tokenizer:
    if backend := getattr(tokenizer, "backend_tokenizer", None):
        return Tokenizer.from_str(backend.to_str())
    if type(tokenizer).__name__ == "SiglipTokenizer":
        return _siglip_unigram(tokenizer)
    raise _no_equivalent(tokenizer)


def _siglip_unigram(tokenizer: LibraryModule) -> Tokenizer:
    """transformers runs this one with SentencePiece, and has no converter for it."""
    from sentencepiece.sentencepiece_model_pb2 import ModelProto

    stored = ModelProto.FromString(tokenizer.sp_model.serialized_model_proto())
    pieces, settings = [(piece.piece, piece.score) for piece in stored.pieces], stored.trainer_spec
    converted = Tokenizer(models.Unigram(pieces, settings.unk_id, settings.byte_fallback))
    steps = [*(_lowercase() if tokenizer.do_lower_case else []), _replace(string.punctuation, ""), *_single_spaces()]
    if table := stored.normalizer_spec.precompiled_charsmap:
        steps += [normalizers.Precompiled(table), *_single_spaces()]
    converted.normalizer = normalizers.Sequence(steps)
    converted.pre_tokenizer = pre_tokenizers.Metaspace()
    converted.post_processor = _between(converted, None, tokenizer.eos_token_id)
    return converted


def _clip_bpe(tokenizer: SimpleTokenizer) -> Tokenizer:
    converted = Tokenizer(models.BPE(tokenizer.encoder, list(tokenizer.bpe_ranks), end_of_word_suffix="</w>"))
    words = pre_tokenizers.Split(Regex(f"(?i){tokenizer.pat.pattern}"), "removed", invert=True)
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    converted.pre_tokenizer = pre_tokenizers.Sequence([words, as_bytes])
    special = (tokenizer.decoder[number] for number in tokenizer.all_special_ids)
    converted.add_special_tokens([AddedToken(token, normalized=False) for token in special])
    converted.post_processor = _between(converted, tokenizer.sot_token_id, tokenizer.eot_token_id)
    return converted


def _between(tokenizer: Tokenizer, start: int | None, end: int) -> processors.TemplateProcessing:
    special = [(tokenizer.id_to_token(number), number) for number in (start, end) if number is not None]
    *before, after = (token for token, _ in special)
    return processors.TemplateProcessing([*before, "$A", after], special_tokens=special)


def _with_cleaning(tokenizer: Tokenizer, clean: Callable[[str], str]) -> Tokenizer:
    """open_clip's, but for HTML entities and the repair of mis-decoded text, which no normalizer can do."""
    spaces = Replace("_", " ")
    kinds: dict[str, list[Normalizer]] = {
        "whitespace": [],
        "whitespace_underscore": [spaces],
        "lower": _lowercase(),
        "canonicalize": [spaces, _replace(string.punctuation, ""), *_lowercase()],
    }
    own: list[Normalizer] = next((steps for name, steps in kinds.items() if get_clean_fn(name) is clean), [])
    # Added tokens are found before any normalizer runs, whereas open_clip's cleaning removes some, such as "\n".
    settings = json.loads(tokenizer.to_str())
    settings["added_tokens"] = [
        token
        for token in settings["added_tokens"]
        if token["content"] in clean(f"a{token['content']}a") or tokenizer.model.token_to_id(token["content"]) is None
    ]
    cleaning = Tokenizer.from_str(json.dumps(settings))
    before = [*_character_fixes(), *own, *_single_spaces()]
    cleaning.normalizer = normalizers.Sequence([*before, tokenizer.normalizer] if tokenizer.normalizer else before)
    return cleaning


def _character_fixes() -> list[Normalizer]:
    """ftfy's: of terminal escapes, ligatures, wide letters, control characters and curly quotes."""
    quotes, windows_1252 = (0x2BC, *range(0x2018, 0x2020)), range(0x80, 0xA0)
    by_fix = defaultdict(list)
    for character in map(
        chr, (*chardata.LIGATURES, *chardata.WIDTH_MAP, *chardata.CONTROL_CHARS, *quotes, *windows_1252)
    ):
        if (fixed := ftfy.fix_text(character)) != character:
            by_fix[fixed].append(character)
    escapes = Replace(Regex(r"\x1b\[[\d;]*[a-zA-Z]"), "")
    return [escapes, *(_replace(characters, fixed) for fixed, characters in by_fix.items()), normalizers.NFC()]


def _lowercase() -> list[Normalizer]:
    """As Python does it, which knows the Greek final sigma."""
    final_sigma = Replace(Regex(r"(?<=\p{Cased})\x{3a3}(?!\p{Cased})"), "\N{GREEK SMALL LETTER FINAL SIGMA}")
    return [final_sigma, normalizers.Lowercase()]


def _single_spaces() -> list[Normalizer]:
    return [Replace(Regex(r"\s+"), " "), normalizers.Strip()]


def _replace(characters: Iterable[str], replacement: str) -> Normalizer:
    return Replace(Regex("[" + "".join(f"\\x{{{ord(each):x}}}" for each in characters) + "]"), replacement)
