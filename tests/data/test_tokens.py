import open_clip
import torch
from hypothesis import given
from hypothesis import strategies as st

from clipmill.data.tokenization import tokenize

TOKENIZER = open_clip.SimpleTokenizer()
PIECES = st.text(st.characters(max_codepoint=127), max_size=9) | st.sampled_from(
    ["&amp;", "Ã©", "<b>", "A  b", "\x1b[1m"]
)


@given(st.lists(st.lists(PIECES, max_size=3).map("".join), min_size=1, max_size=5))
def test_the_tokens_are_the_tokenizers_own(captions):
    captions += captions[:2]
    assert torch.equal(tokenize(TOKENIZER, captions, [0] * len(captions)), TOKENIZER(captions))
