"""Base classes and arithmetic that the layers share."""
