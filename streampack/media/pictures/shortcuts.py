"""Quicker ways to what the image processors of the built-in families give."""

import copy
import functools
import importlib
from typing import Any

import numpy as np

from streampack.errors import require
from streampack.media.pictures.resampling import equals_pillow, planes_of, resized


def with_quick_resizing(image_processor: Any) -> Any:
    """A copy that gives the same results, and in which `resized` takes the place of Pillow."""
    if image_processor.backend != "pil":
        return image_processor
    quick = copy.copy(image_processor)
    usual: type = type(image_processor)
    quick.__class__ = _quick_class(usual)
    return quick


@functools.cache
def _quick_class(slow: type) -> type:
    backend: Any = require("transformers.image_processing_backends", "images").PilBackend

    class QuickBackend(backend):
        """It comes between a processor's own methods, which choose the sizes, and those that use Pillow."""

        def process_image(self, image: Any, *arguments: Any, **settings: Any) -> np.ndarray:
            if getattr(image, "mode", None) == "RGB":
                return planes_of(image)
            return super().process_image(image, *arguments, **settings)

        def resize(self, image: np.ndarray, size: Any, resample: Any = None, **settings: Any) -> np.ndarray:
            sides, is_plain = _sides(size, *image.shape[-2:]), image.dtype == np.uint8 and not settings
            if sides and is_plain and equals_pillow(image.shape[-2:], sides, resample):
                return resized(image, sides, int(resample))
            return super().resize(image, size, resample, **settings)

    return type(slow.__name__, (slow, QuickBackend), {})


def _sides(size: Any, height: int, width: int) -> tuple[int, int] | None:
    """The height and width that a processor's `size` gives a picture, for the two usual kinds of it."""
    if size.longest_edge or size.max_height or size.max_width:
        return None
    if short := size.shortest_edge:
        return (
            (int(short * height / width), short) if width <= height else (short, int(short * width / height))
        )
    return (size.height, size.width) if size.height and size.width else None


def first_size(name: str, processor: Any, height: int, width: int) -> tuple[int, int] | None:
    """The size to which the image processor of this name brings a picture before all else; or None."""
    if processor.backend != "pil" or not processor.do_resize:
        return None
    module, size = importlib.import_module(type(processor).__mro__[1].__module__), processor.size
    if name == "Qwen2VLImageProcessor":
        cell = processor.patch_size * processor.merge_size
        return module.smart_resize(height, width, cell, size.shortest_edge, size.longest_edge)
    if name in ("Idefics3ImageProcessor", "SmolVLMImageProcessor") and size.longest_edge:
        blank = np.broadcast_to(np.uint8(0), (3, height, width))
        return module.get_resize_output_image_size(blank, size.longest_edge)
    is_plain = name in ("CLIPImageProcessor", "SiglipImageProcessor", "Gemma3ImageProcessor")
    return _sides(size, height, width) if is_plain else None
