"""The former home of `rereadable`, until its last importer has moved to `_core.data`."""

from kerasreg._core.data import rereadable as data

__all__ = ["data"]
