"""Looking inside a model and a run."""
