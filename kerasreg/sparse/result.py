"""What `select_features` returns."""

import dataclasses
from typing import Any

import keras
import numpy as np

from kerasreg._core.plotting import label_log_axis, new_axes

_NAMES_SHOWN = 30


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class FeatureSelection:
    """The outcome of `select_features`. Prints as the chosen columns, best first.

    ```python
    chosen = kerasreg.select_features(build_model, x, y, validation_data=(x_val, y_val))
    x_narrow = x[:, chosen.support]
    ```

    Attributes:
        support: For each column, whether it was chosen.
        ranking: For each column, its rank: 1 is the best. A group's columns share a rank.
        names: For each column, its name in the data frame, or else its position.
        columns: The names of the chosen columns, best first.
        model: A compiled model, trained on the chosen columns. It takes all the columns, and
            ignores the values of the others.
        losses: The validation loss for each number of columns that was tried.
    """

    support: np.ndarray
    ranking: np.ndarray
    names: list[Any]
    model: keras.Model
    losses: dict[int, float]

    @property
    def columns(self) -> list[Any]:
        return [self.names[i] for i in np.argsort(self.ranking, kind="stable") if self.support[i]]

    def plot(self, ax: Any = None) -> Any:
        """Draws validation loss against the number of columns. Returns the Matplotlib axes."""
        if ax is None:
            ax = new_axes((6.5, 4))
        kept = int(self.support.sum())
        ax.plot(list(self.losses), list(self.losses.values()), "o-", label="validation loss")
        ax.axvline(kept, color="grey", linestyle="--", label=f"chosen ({kept})")
        ax.set(xscale="log", xlabel="Number of columns (log scale)", ylabel="Validation loss")
        label_log_axis(ax.xaxis)
        ax.spines[["top", "right"]].set_visible(False)
        ax.legend(frameon=False)
        return ax

    def __repr__(self) -> str:
        kept = list(map(str, self.columns))
        shown = ", ".join(kept[:_NAMES_SHOWN] + ["..."] * (len(kept) > _NAMES_SHOWN))
        return f"Kept {len(kept)} of {len(self.names)} columns: {shown}"
