"""The name under which the loader's workers import `ProcessedMedia`."""

from streampack.media.processed import ProcessedMedia as ProcessedPictures

__all__ = ["ProcessedPictures"]
