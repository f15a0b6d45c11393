"""From a plan to batches in a training loop."""
