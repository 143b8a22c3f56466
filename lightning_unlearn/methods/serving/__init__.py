"""An approximate method as one request's work: its data from the lineage, its weights stored."""
