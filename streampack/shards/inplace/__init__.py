"""Other programs' files of token ids, which are read where they lie."""
