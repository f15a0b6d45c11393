"""From users' files to tokenised samples."""
