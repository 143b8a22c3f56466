"""What the approximate methods share: their data, goals, guard and search for a step size."""
