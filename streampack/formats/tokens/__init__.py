"""Other programs' token files, which are read in place."""
