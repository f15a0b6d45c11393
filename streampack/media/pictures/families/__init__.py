"""An adapter for each family of models that read pictures."""
