"""Work that the test processes do once, so that hundreds of small runs need not. Importing this does it."""

import copy
import functools
import gc

import open_clip.factory
import torch._dynamo
import torch.utils.tensorboard  # noqa: F401
import transformers.models.clip.modeling_clip  # noqa: F401

import clipmill.cli.train
import clipmill.run.trainer  # noqa: F401

_build_tokenizer = open_clip.factory.SimpleTokenizer


@functools.cache
def _usual_tokenizer():
    return _build_tokenizer()


def _tokenizer(context_length=77, **settings):
    """Its tables take a third of a small run's time to build."""
    if settings:
        return _build_tokenizer(context_length=context_length, **settings)
    tokenizer = copy.copy(_usual_tokenizer())
    tokenizer.context_length, tokenizer.cache = context_length, dict(tokenizer.cache)
    return tokenizer


_usual_tokenizer()
open_clip.factory.SimpleTokenizer = _tokenizer
gc.freeze()  # or a forked rank's first collection would copy every page
