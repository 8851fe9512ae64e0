import subprocess
import sys

import pytest

from tools.soaking import checks

# Two passes over six samples, in steps of four.
SOUND = {
    step: [(label, step) for label in labels]
    for step, labels in enumerate([(0, 1, 2, 3), (4, 5, 3, 0), (5, 2, 1, 4)], 1)
}


@pytest.mark.slow
def test_a_short_soak_passes(request):
    words = ["tools/soak.py", "--faults=6", "--seed=0", "--max-ranks=2", "--phase-steps=4"]
    output = subprocess.check_output([sys.executable, *words], text=True, cwd=request.config.rootpath)
    assert "\n6 faults in " in output
    assert "none lost or repeated" in output


def test_the_soak_notices_lost_and_repeated_work():
    checks.check_passes(SOUND, last_step=3, samples=6)
    with pytest.raises(checks.SoakFailure, match="pass 2 has one sample 2 times"):
        checks.check_passes(SOUND | {3: SOUND[1]}, last_step=3, samples=6)
    with pytest.raises(checks.SoakFailure, match="not every step"):
        checks.check_passes({1: SOUND[1], 3: SOUND[3]}, last_step=3, samples=6)
    with pytest.raises(checks.SoakFailure, match="after the checkpoint of step 1"):
        checks.add_launch({}, {3: SOUND[3]}, saved_step=1)
    with pytest.raises(checks.SoakFailure, match="other samples"):
        checks.add_launch(dict(SOUND), {2: SOUND[3]}, saved_step=1)


def test_the_soak_notices_other_losses():
    unbroken = [(1, 2.0), (2, 1.0)]
    assert checks.check_losses([(1, 2.0), (2, 1.00001)], unbroken) == pytest.approx(1e-5)
    with pytest.raises(checks.SoakFailure, match="the loss of step 2 differs"):
        checks.check_losses([(1, 2.0), (2, 1.001)], unbroken)
    with pytest.raises(checks.SoakFailure, match="has the steps"):
        checks.check_losses([(1, 2.0), (1, 2.0), (2, 1.0)], unbroken)
