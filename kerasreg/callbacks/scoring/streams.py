"""The former home of `is_stream`, until its last importer has moved to `_core.data`."""

from kerasreg._core.data import is_stream

__all__ = ["is_stream"]
