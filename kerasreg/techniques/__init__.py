"""One file for each technique: its checks, how it applies, and what `tune` tries."""
