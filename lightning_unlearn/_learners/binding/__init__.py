"""What lets a user's own code run on an ensemble's members. ``bound_module`` puts it together."""
