"""What a model needs of a batch: masks and losses."""
