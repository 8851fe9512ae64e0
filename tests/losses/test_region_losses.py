import math

import pytest
import torch
import torch.nn.functional as F

from clipmill.recipes.regions.losses import cosine_distance, divergence, federated_classes, federated_loss


def test_identical_features_lose_nothing():
    features = F.normalize(torch.randn(5, 8, dtype=torch.float64), dim=1)
    logits = 100 * features @ features.T
    assert cosine_distance(features, features) == pytest.approx(0, abs=1e-12)
    assert cosine_distance(features, -features) == pytest.approx(10)
    assert divergence(logits, logits, torch.ones(5, dtype=torch.bool)) == 0


def test_the_divergence_is_from_the_teacher_over_the_rows_that_count():
    student, teacher = 5 * torch.randn(2, 3, 7, dtype=torch.float64)
    p, q = teacher.softmax(1), student.softmax(1)
    expected = (p * (p / q).log()).sum(1)[[0, 2]].sum()
    torch.testing.assert_close(divergence(student, teacher, torch.tensor([True, False, True])), expected)


@pytest.mark.parametrize(("classes", "fewest", "size"), [(300, 100, 100), (30, 100, 30), (300, 2, 3)])
def test_zero_logits_lose_ln_2_for_each_class_of_the_federated_set(classes, fewest, size):
    labels = torch.tensor([7, 29, -1, 7, 0])
    chosen = federated_classes(labels, classes, fewest, torch.tensor(5))
    assert chosen.sum() == size
    assert chosen[[0, 7, 29]].all()
    assert federated_loss(torch.zeros(5, classes), labels, chosen) / 4 == pytest.approx(size * math.log(2))


def test_absent_classes_are_drawn_uniformly_and_independently():
    draws = torch.stack([federated_classes(torch.tensor([3]), 21, 6, torch.tensor(seed)) for seed in range(3000)])
    absent = draws[:, torch.arange(21) != 3].double()
    together = (absent.T @ absent / 3000)[~torch.eye(20, dtype=torch.bool)]
    assert (absent.mean(0) - 5 / 20).abs().max() < 0.035
    assert (together - 5 * 4 / (20 * 19)).abs().max() < 0.02
