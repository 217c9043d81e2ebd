"""Searches for the best mix of regularisers."""
