"""What every rule reads."""

import dataclasses

from kerasreg.diagnosis.curves import Curves
from kerasreg.diagnosis.rules.trend import Trend


@dataclasses.dataclass(frozen=True)
class Run:
    """The finite part of the curves, with their trends."""

    curves: Curves
    val: Trend
    train: Trend | None
    score: Trend | None
    train_score: Trend | None
    # Where training loss began.
    origin: float

    @property
    def levels(self) -> str:
        text = f"Validation loss levelled off near {self.val.end:.3g}"
        return text + (f", with training loss near {self.train.end:.3g}" if self.train else "")

    @classmethod
    def of(cls, curves: Curves) -> "Run":
        assert curves.val is not None
        val, train = Trend.of(curves.val), Trend.if_known(curves.train)
        starts = ((train or val).start, curves.first_train)
        return cls(
            curves,
            val,
            train,
            score=Trend.if_known(curves.ranking),
            train_score=Trend.if_known(curves.train_ranking),
            origin=max(start for start in starts if start is not None),
        )

    @property
    def recent_fall(self) -> str:
        val = self.val
        return (
            f"Validation loss fell from about {val.end + val.recent_fall:.4g} to {val.end:.4g} "
            f"since {self.curves.when(-1 - val.recent)}"
        )
