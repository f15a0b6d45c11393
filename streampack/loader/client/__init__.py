"""A trainer's side of the data workers: requests and failover."""
