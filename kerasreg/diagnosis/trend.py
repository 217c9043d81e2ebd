"""Tells a curve's course from its noise."""

import dataclasses
import math

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

MATERIAL_RISE = 0.04
MATERIAL_FALL = 0.01
NOISE_MULTIPLE = 3.0
# A slope of this many standard errors is seldom chance.
STEADY_SLOPE = 2.5


@dataclasses.dataclass(frozen=True)
class Trend:
    """A curve's running median, and how far chance alone moves it."""

    raw: np.ndarray
    smooth: np.ndarray
    window: int
    jitter: float
    margin: float
    # The value from which shares of the curve are measured.
    zero: float = 0.0

    @classmethod
    def of(cls, curve: np.ndarray, zero: float = 0.0) -> Trend:
        window = min(2 * (len(curve) // 12) + 1, 15)
        medians = np.median(sliding_window_view(curve, window), axis=1)
        # Second differences cancel a steady trend; for white noise their median size is 1.65 sd.
        recent = curve[-max(len(curve) * 2 // 3, 12) :]
        jitter = float(np.median(np.abs(np.diff(recent, 2)))) / 1.65
        margin = NOISE_MULTIPLE * jitter * min(1.0, 1.5 / math.sqrt(window))
        return cls(curve, np.pad(medians, window // 2, mode="edge"), window, jitter, margin, zero)

    @classmethod
    def if_known(cls, curve: np.ndarray | None, zero: float = 0.0) -> Trend | None:
        return cls.of(curve, zero) if curve is not None and np.isfinite(curve).all() else None

    def exceeds(self, change: float, share: float) -> bool:
        """Whether a change is more than chance and than `share` of the curve's lowest value."""
        return bool(change > max(share * self.least_size, self.margin))

    @property
    def start(self) -> float:
        return float(self.raw[0])

    @property
    def end(self) -> float:
        return float(self.smooth[-1])

    @property
    def size(self) -> float:
        """How far the curve ends from its zero."""
        return abs(self.end - self.zero)

    @property
    def least_size(self) -> float:
        return abs(float(self.smooth.min()) - self.zero)

    @property
    def rise(self) -> float:
        return self.end - float(self.smooth.min())

    @property
    def recent(self) -> int:
        """How many values make the last quarter."""
        return max(len(self.smooth) // 4, 2)

    @property
    def recent_fall(self) -> float:
        return float(self.smooth[-1 - self.recent]) - self.end

    @property
    def is_falling(self) -> bool:
        return self._median_falls or self._sets_new_lows

    @property
    def _sets_new_lows(self) -> bool:
        """Whether the curve falls by fits and starts, which a running median is slow to show."""
        half = self.raw[len(self.raw) // 2 :]
        new_low = self.raw[: -self.recent].min() - self.raw[-self.recent :].min()
        if len(half) < 5 or new_low <= MATERIAL_RISE * self.least_size:
            return False
        places = np.arange(len(half)) - (len(half) - 1) / 2
        slope = places @ half / (places @ places)
        scatter = np.std(half - slope * places, ddof=2)
        return bool(-slope * math.sqrt(places @ places) > STEADY_SLOPE * scatter)

    @property
    def _median_falls(self) -> bool:
        if self.recent_fall <= MATERIAL_FALL * self.least_size:
            return False
        # A short run's curvature inflates `jitter`, but three new lows in a row are seldom chance.
        if self.window == 1 and (np.diff(np.minimum.accumulate(self.raw)[-4:]) < 0).all():
            return True
        # A slow fall may show through the noise only over the whole second half.
        longer_fall = self.smooth[len(self.smooth) // 2] - self.end
        return bool(max(self.recent_fall, min(longer_fall, 3 * self.recent_fall)) > self.margin)

    @property
    def turn(self) -> int | None:
        """The place of the minimum, if the curve has risen from it for good."""
        least = MATERIAL_RISE * self.least_size
        climbs = self.window == 1 and (np.diff(self.raw[-4:]) > 0).all() and self.rise > least
        if climbs or self.exceeds(self.rise, MATERIAL_RISE):
            # The running median says roughly where the minimum is, and the raw curve exactly.
            lowest = np.convolve(self.smooth == self.smooth.min(), np.ones(self.window), "same")
            return int(np.where(lowest > 0, self.raw, np.inf).argmin())
        # The running median misses a minimum at the first value, so compare the second half to it.
        if self.raw[len(self.raw) // 2 :].min() - self.start > max(least, self.jitter):
            return int(self.raw.argmin())
        return None
