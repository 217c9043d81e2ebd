"""Regularisation for Keras 3. Importing the package registers its objects with Keras."""

from kerasreg import callbacks, criteria, layers, optimizers, regularizers
from kerasreg.diagnosis.diagnose import diagnose
from kerasreg.diagnosis.report import Diagnosis
from kerasreg.sparse.result import FeatureSelection
from kerasreg.sparse.select_features import select_features
from kerasreg.sparse.sparsity import Sparsity, WeightSparsity, sparsity
from kerasreg.surgery.recipe import recipe
from kerasreg.surgery.regularize import regularize
from kerasreg.surgery.strip import strip
from kerasreg.tuning.result import TuneResult
from kerasreg.tuning.tune import tune
from kerasreg.uncertainty.predict_mc import predict_mc
from kerasreg.uncertainty.prediction import MonteCarloPrediction

__version__ = "0.3.0"

__all__ = [
    "Diagnosis",
    "FeatureSelection",
    "MonteCarloPrediction",
    "Sparsity",
    "TuneResult",
    "WeightSparsity",
    "callbacks",
    "criteria",
    "diagnose",
    "layers",
    "optimizers",
    "predict_mc",
    "recipe",
    "regularize",
    "regularizers",
    "select_features",
    "sparsity",
    "strip",
    "tune",
]
