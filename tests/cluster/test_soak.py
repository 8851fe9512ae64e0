import subprocess
import sys

import pytest

from tools import soak

# Two passes over six samples, in steps of four.
SOUND = {
    step: [(label, step) for label in labels]
    for step, labels in enumerate([(0, 1, 2, 3), (4, 5, 3, 0), (5, 2, 1, 4)], 1)
}


@pytest.mark.slow
def test_a_short_soak_passes():
    output = subprocess.check_output([sys.executable, soak.__file__, "--kills", "1", "--max-ranks", "2"], text=True)
    assert output.count("kill ") == 1
    assert "none lost or repeated" in output


def test_the_soak_notices_lost_and_repeated_work():
    soak.check_passes(SOUND, last_step=3, samples=6)
    with pytest.raises(soak.SoakFailure, match="pass 2 has one sample 2 times"):
        soak.check_passes(SOUND | {3: SOUND[1]}, last_step=3, samples=6)
    with pytest.raises(soak.SoakFailure, match="not every step"):
        soak.check_passes({1: SOUND[1], 3: SOUND[3]}, last_step=3, samples=6)
    with pytest.raises(soak.SoakFailure, match="after the checkpoint of step 1"):
        soak.add_launch({}, {3: SOUND[3]}, saved_step=1)
    with pytest.raises(soak.SoakFailure, match="other samples"):
        soak.add_launch(dict(SOUND), {2: SOUND[3]}, saved_step=1)
