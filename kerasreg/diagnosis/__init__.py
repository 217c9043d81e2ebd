"""From learning curves to a verdict, advice and pictures."""
