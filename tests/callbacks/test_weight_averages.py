import keras
import numpy as np
import pytest

from kerasreg.callbacks.weight_averages import Averager, RunningAverage


@pytest.mark.parametrize("best", [2, 4, 7, 10])
def test_a_costly_average_is_scored_around_its_best_and_seldom_after(best):
    averager = Averager(
        keras.Sequential([keras.Input((500,)), keras.layers.Dense(500)]), None, None
    )
    average, scored = RunningAverage(), []
    for epoch in range(1, best + 11):
        average.update([np.zeros(1)], [True])
        if averager.is_due(average):
            average.note_score(abs(epoch - best))
            scored.append(epoch)
    assert {best - 1, best, best + 1} <= set(scored)
    assert sum(epoch > best for epoch in scored) <= 3
