"""Tokenizers and chat templates, and which tokens have a loss."""
