"""The one list of techniques."""

import dataclasses
from typing import Any

from kerasreg.techniques.augmentation import Augmentation
from kerasreg.techniques.dropconnect import DropConnectTechnique
from kerasreg.techniques.dropout import Dropout
from kerasreg.techniques.feature_penalty import FeaturePenalty
from kerasreg.techniques.learning_rate import LearningRate
from kerasreg.techniques.mixing import Mixing
from kerasreg.techniques.normalization import Normalization
from kerasreg.techniques.penalty import Penalty
from kerasreg.techniques.technique import Technique
from kerasreg.techniques.weight_decay import WeightDecay

# In the order they are applied: images are augmented before they are mixed, and a layer's
# outputs are dropped after its connections.
TECHNIQUES: tuple[type[Technique], ...] = (
    Augmentation,
    Mixing,
    Penalty,
    FeaturePenalty,
    WeightDecay,
    DropConnectTechnique,
    Dropout,
    Normalization,
    LearningRate,
)


def requested(arguments: dict[str, Any]) -> list[Technique]:
    """The techniques that are given an argument, with their arguments checked."""
    found = []
    for technique in TECHNIQUES:
        own = {field.name: arguments.get(field.name) for field in dataclasses.fields(technique)}
        if any(value is not None for value in own.values()):
            found.append(technique(**own))
    return found
