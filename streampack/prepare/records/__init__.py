"""The shapes of records, read as documents, conversations or token ids."""
