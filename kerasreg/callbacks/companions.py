"""A user's callbacks, for a `fit` that runs under an `EarlyStopping` of ours."""

import copy
from collections.abc import Sequence
from typing import Any

import keras


def companions(callbacks: Sequence[Any] | None) -> list[Any]:
    """Without other stoppers, which would restore other weights than those that were scored."""
    return [
        # It would hold this `fit` to the last one's best score.
        copy.copy(callback) if isinstance(callback, keras.callbacks.ReduceLROnPlateau) else callback
        for callback in callbacks or []
        if not isinstance(callback, keras.callbacks.EarlyStopping)
    ]
