"""Which samples go into which pack and step: a pure function of lengths."""
