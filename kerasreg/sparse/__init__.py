"""Tools for models with exact zeros."""
