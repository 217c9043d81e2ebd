"""What `EarlyStopping` remembers of a run."""
