"""What runs an approximate method: its data, goals, guard and search for a step size."""
