"""The file formats that records are read from."""
