"""What a dataset holds and how it packs, worked out from indexes, as text, JSON or a web page."""
