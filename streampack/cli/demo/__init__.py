"""`streampack demo`: its dataset, its model and its training loop."""
