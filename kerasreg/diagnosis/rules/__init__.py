"""From curves to a verdict. `judge.py` tries the rules in order."""
