"""Users' files, in any format, as streams of records."""
