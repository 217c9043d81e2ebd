"""One overfitting run, which the readers' tests save in many ways."""

import numpy as np

T = np.arange(20)
LOSS = (0.1 + np.exp(-T / 4)).round(4)
VAL = (0.4 + np.exp(-T / 2) + 0.03 * np.maximum(T - 7, 0)).round(4)
ACCURACY = (1 - VAL / 2).round(4)


def assert_is_the_run(diagnosis, rows=slice(None)):
    np.testing.assert_array_equal(diagnosis.curves.epochs, T[rows])
    np.testing.assert_allclose(diagnosis.curves.train, LOSS[rows], rtol=1e-6)
    np.testing.assert_allclose(diagnosis.curves.val, VAL[rows], rtol=1e-6)
    assert diagnosis.verdict == "overfitting"
    assert diagnosis.best_epoch == T[rows][VAL[rows].argmin()]


def printed(template, epochs=T, scale=1):
    """`template`, filled in for each epoch. `n` counts from one, and `t` from zero."""
    return "".join(
        template.format(
            t=t,
            n=t + 1,
            step=100 * (t + 1),
            loss=f"{scale * LOSS[t]:.4f}",
            above=f"{LOSS[t] + 0.05:.4f}",
            below=f"{LOSS[t] - 0.05:.4f}",
            val=f"{scale * VAL[t]:.4f}",
            val_above=f"{VAL[t] + 0.1:.4f}",
            val_below=f"{VAL[t] - 0.1:.4f}",
            acc=f"{ACCURACY[t]:.4f}",
            percent=f"{100 * ACCURACY[t]:.2f}",
            right=round(10_000 * ACCURACY[t]),
        )
        for t in epochs
    )
