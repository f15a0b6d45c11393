"""Packing any iterable of samples, such as a webdataset pipeline."""

from streampack.loader.pack_stream import pack_stream

__all__ = ["pack_stream"]
