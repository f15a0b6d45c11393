"""The data worker: a stateless server of compact batches."""
