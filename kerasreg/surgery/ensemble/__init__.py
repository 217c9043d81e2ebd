"""Ensembles: making one from a model, training it, and writing it out in stock layers."""
