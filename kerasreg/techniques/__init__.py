"""One file for each technique: its checks, how it applies, what `tune` tries, and its advice."""
