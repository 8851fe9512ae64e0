import random

import pytest
from pycocoevalcap.bleu.bleu import Bleu
from pycocoevalcap.cider.cider import Cider

from clipmill.recipes.caption.caption_metrics import caption_scores


@pytest.mark.parametrize("seed", range(6))
def test_bleu_and_cider_equal_the_coco_benchmarks(seed):
    draws = random.Random(seed)

    def sentence(longest):
        return " ".join(draws.choices(["a", "red", "dog", "on", "grass"], k=draws.randint(1, longest)))

    references = [[sentence(12) for _ in range(draws.randint(1, 5))] for _ in range(40)]
    written = [draws.choice([sentence(4 + 3 * seed), own[0] + " dog", ""]) for own in references]
    theirs = dict(enumerate(references)), {number: [text] for number, text in enumerate(written)}
    scores = caption_scores(written, references)
    assert scores["bleu4"] == pytest.approx(Bleu(4).compute_score(*theirs, verbose=0)[0][3], rel=1e-6)
    assert scores["cider"] == pytest.approx(Cider().compute_score(*theirs)[0], rel=1e-9)
    assert scores["bleu4"] > 0.01 < scores["cider"]


def test_case_and_punctuation_do_not_count_in_any_script():
    references = [["A cat", "A red dog, on grass."], ["赤い犬が走る。"]]
    scores = caption_scores(["a red dog on grass", "赤い犬が走る"], references)
    assert (scores["bleu4"], scores["exact_match"]) == pytest.approx((1, 1))
    assert caption_scores(["", "red"], references) == {"cider": 0, "bleu4": 0, "exact_match": 0}
