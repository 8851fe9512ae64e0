"""The demo's own text is sound, and it does not warn of its own settings."""

import re

from clipmill.hooks import throughput
from clipmill.recipes.shared import scenes, scenes_demo


def test_no_caption_or_prompt_has_a_before_a_vowel():
    captions = [members["txt"].decode() for _, members in scenes._scenes("train", 100)]
    prompts = [f"a {name}" for name in scenes.CLASS_NAMES]
    assert [text for text in captions + prompts if re.search(r"\ba [aeiou]", text)] == []


def test_the_demo_is_silent_about_its_loader(cli, runs, tmp_path, logged, monkeypatch):
    monkeypatch.setattr(throughput, "_STARVED_SHARE", 0)
    monkeypatch.setattr(throughput, "_STARVED_SECONDS", 1e-9)
    monkeypatch.setattr(scenes_demo, "TRAIN_SCENES", 64)
    monkeypatch.setattr(scenes_demo, "UNSEEN_SCENES", 30)
    cli("demo", "-o", tmp_path / "demo", "--max-steps", 3, "--global-batch-size", 8, "--log-every-n-steps", 1)
    assert not any("Data loading is the bottleneck" in message for message in logged)
    runs.train(max_steps=3)
    assert any("Data loading is the bottleneck" in message for message in logged)
