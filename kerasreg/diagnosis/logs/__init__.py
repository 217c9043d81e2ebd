"""From the logs that people have to one row of numbers for each validation."""
