"""From a record to a sample: shapes, chat templates and tokenizers."""
