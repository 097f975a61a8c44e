import math

import numpy as np
import pytest

from lightning_gradkit.report.series import Curves, Series


@pytest.mark.parametrize("seed", range(5))
def test_each_span_has_the_mean_and_the_peak_of_its_readings(seed):
    rng = np.random.default_rng(seed)
    steps = rng.integers(1000) + rng.integers(0, 10 ** (seed % 3) + 1, 3000).cumsum()
    values, series = rng.normal(size=3000), Series(32)
    for step, value in zip(steps.tolist(), values.tolist(), strict=True):
        series.add(step, value)
        series.add(step, math.nan)
    spans = [steps // series.width == span for span in np.unique(steps // series.width)]
    assert 16 <= len(series) == len(spans) <= 32
    assert series.steps.tolist() == [steps[span][0] for span in spans]
    assert series.means == pytest.approx([values[span].mean() for span in spans])
    assert series.peaks.tolist() == [values[span].max() for span in spans]


def test_rare_readings_keep_their_own_steps():
    series = Series(8)
    for step in (3, 1000, 10**6):
        series.add(step, 1.0)
    assert series.steps.tolist() == [3, 1000, 10**6]


def test_loaded_curves_go_on_as_they_would_have():
    def extend(curves, steps):
        for step in steps:
            curves.add("loss", "", step, math.sin(step))
            curves.add("rms", "a", step, math.nan)
            curves.add("rms", "b", 3 * step, step)
        return curves

    resumed = Curves()
    resumed.load_state_dict(extend(Curves(), range(700)).state_dict())
    found, wanted = extend(resumed, range(700, 1500)).state_dict(), extend(Curves(), range(1500)).state_dict()
    assert found["series"] == wanted["series"]
    assert found["rows"].equal(wanted["rows"])
