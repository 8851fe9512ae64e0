"""Writing captions, against decoding without a cache and against trying every caption."""

import itertools
from functools import partial

import pytest
import torch

from clipmill.errors import InputError
from clipmill.models.captioning.parts import Decoder, DecoderSizes
from clipmill.recipes.caption.beam_search import Search
from clipmill.recipes.caption.lstm import AttentionLSTM
from clipmill.recipes.caption.options import SearchOptions
from clipmill.recipes.caption.transformer import TransformerDecoder

START, END, UNKNOWN = range(3)
WORDS = (3, 4, 5)
SIZES = DecoderSizes(vocabulary=6, image_width=5, context_length=12, width=8, layers=2, heads=2, embedding_width=3)
IMAGES = torch.randn(9, 4, 5, generator=torch.Generator().manual_seed(0), dtype=torch.float64)


class Uncached(Decoder):
    def __init__(self, inner):
        super().__init__()
        self.inner, self.head = inner, inner.head

    def forward(self, tokens, image):
        return self.inner(tokens, image)


@pytest.fixture(params=[TransformerDecoder, AttentionLSTM])
def decoder(request):
    torch.manual_seed(1)
    decoder = request.param(SIZES).double().eval()
    for parameter in decoder.parameters():  # large weights, so that pictures get different captions
        torch.nn.init.normal_(parameter, std=0.7)
    decoder.requires_grad_(False)
    # The end is made about as likely as the likeliest word, so that some captions end early.
    logits = decoder.head(decoder(torch.full((len(IMAGES), 3), WORDS[0]), IMAGES))
    decoder.head.bias[END] += (logits[..., WORDS].amax(2) - logits[..., END]).median()
    return decoder


def search(decoder, **options):
    return Search(decoder, START, END, [UNKNOWN], SIZES.context_length, SearchOptions(**options))


def log_probabilities(decoder, image, tokens):
    return decoder.head(decoder(torch.tensor([[START, *tokens]]), image[None])[0]).log_softmax(1)


@pytest.mark.parametrize("beam_size", [1, 3])
def test_cached_decoding_equals_uncached_and_each_picture_alone(decoder, beam_size):
    written = search(decoder, beam_size=beam_size)(IMAGES)
    assert written == search(Uncached(decoder), beam_size=beam_size)(IMAGES)
    assert written == [search(decoder, beam_size=beam_size)(image[None])[0] for image in IMAGES]
    assert len(set(map(len, written))) > 1, "pictures should leave the batch at different steps"


@pytest.mark.parametrize(("least", "most"), [(0, 10), (1, 2), (4, 6)])
def test_greedy_search_and_a_beam_of_one_take_the_likeliest_token_each_time(decoder, least, most):
    def plainly(image):
        tokens = []
        while len(tokens) < most:
            scores = log_probabilities(decoder, image, tokens)[-1]
            if (best := max((*WORDS, *[END] * (len(tokens) >= least)), key=lambda token: scores[token])) == END:
                break
            tokens.append(best)
        return tokens

    finder = search(decoder, min_length=least, max_length=most)
    assert finder.greedy(IMAGES) == finder.beam(IMAGES) == list(map(plainly, IMAGES))


@pytest.mark.parametrize(("least", "penalty"), [(0, 0), (1, 1), (2, 2)])
def test_a_wide_beam_finds_the_best_of_all_captions(decoder, least, penalty):
    def score(image, tokens):
        targets = [*tokens, END][:3]
        return log_probabilities(decoder, image, tokens)[range(len(targets)), targets].sum() / len(targets) ** penalty

    captions = [list(each) for length in range(least, 4) for each in itertools.product(WORDS, repeat=length)]
    found = search(decoder, beam_size=40, min_length=least, max_length=3, length_penalty=penalty)(IMAGES[:5])
    assert found == [max(captions, key=partial(score, image)) for image in IMAGES[:5]]


@pytest.mark.parametrize(("options", "named"), [({"max_length": 11}, "--max-length"), ({"min_length": 11}, "--min")])
def test_lengths_that_cannot_be_met_are_refused(decoder, options, named):
    with pytest.raises(InputError, match=named):
        search(decoder, **options)(IMAGES)
