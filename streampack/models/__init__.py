"""What a model needs of a batch: the probe, input forms, attention, losses and log-probabilities."""
