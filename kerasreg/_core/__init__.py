"""What every feature shares. Nothing here imports from the rest of the package."""
