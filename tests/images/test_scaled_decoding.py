import numpy as np
import pytest
from PIL import ExifTags, Image

from clipmill.hooks import throughput
from clipmill.images.decode import decode_image
from tests.support.samples import encode, pair_shards, picture


@pytest.mark.parametrize("orientation", [None, 6])
def test_a_large_jpeg_is_reduced_but_keeps_enough_pixels(orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    data = encode(picture(0, (800, 480)), "JPEG", quality=95, **({"exif": exif} if orientation else {}))
    whole, reduced = decode_image(data, 0), decode_image(data, 0, enough_side=100)
    assert reduced.shape == (whole.shape[0] // 4, whole.shape[1] // 4, 3)
    assert np.abs(np.asarray(Image.fromarray(whole).reduce(4), float) - reduced).mean() < 1.5
    assert np.array_equal(decode_image(data, 0, enough_side=241), whole)


def test_other_formats_stay_whole():
    assert decode_image(encode(picture(0, (80, 48))), 0, enough_side=10).shape == (48, 80, 3)


def test_a_starved_run_is_told_of_it_only_where_it_helps(runs, tmp_path, logged, monkeypatch):
    monkeypatch.setattr(throughput, "_STARVED_SECONDS", 1e-9)
    monkeypatch.setattr(throughput, "_STARVED_SHARE", 0)
    large = {n: {"jpg": encode(picture(n, (160, 120)), "JPEG"), "txt": b"%d" % n} for n in range(12)}
    small = {n: {"jpg": encode(picture(n, (24, 24)), "JPEG"), "txt": b"%d" % n} for n in range(12)}
    jobs = {"small": (small, False), "large": (large, False), "scaled": (large, True)}
    for name, (members, is_scaled) in jobs.items():
        shards = pair_shards(tmp_path / name, 12, replace=members)
        runs.train(name, train_data=shards, max_steps=3, scaled_decoding=is_scaled)
    assert ["--scaled-decoding" in line for line in logged if "is the bottleneck" in line] == [False, True, False]
    assert runs.series("scaled") != runs.series("large")
    assert runs.series("scaled") == pytest.approx(runs.series("large"), rel=0.05)
