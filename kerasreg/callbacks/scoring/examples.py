"""The former home of `Examples`, until its last importer has moved to `_core.data`."""

from kerasreg._core.data import Examples
from kerasreg._core.data import ReadOptions as Reading

__all__ = ["Examples", "Reading"]
