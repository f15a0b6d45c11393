"""Shards on disk: tar files and token files, each with its index and its reader."""
