"""Adds regularisation to a model that exists, and takes it out again."""
