"""Tokenizers and chat templates: from a conversation to its ids and mask."""
