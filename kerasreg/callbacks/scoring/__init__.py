"""How `EarlyStopping` scores and improves weights on data."""
