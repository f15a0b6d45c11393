"""From a plan to compact batches, without torch."""
