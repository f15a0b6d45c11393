"""The kinds of media. To all other packages, each is a span of tokens that cannot be cut, with a payload."""
