"""The built-in adapters for families of models that read pictures."""

import math
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from streampack.errors import ConfigError, Option
from streampack.media.kind import Arrays
from streampack.media.pictures.family import PictureFamily, UnknownFamily
from streampack.media.pictures.opening import PictureError
from streampack.media.processor import ProcessorInfo, ProcessorParts

if TYPE_CHECKING:
    from PIL.Image import Image

MAX_RATIO = 200


class QwenFamily(PictureFamily):
    """Qwen2-VL, Qwen2.5-VL and Qwen3-VL: a picture keeps its shape, and its placeholders form a grid."""

    name = "qwen_vl"
    processors = ("Qwen2VLProcessor", "Qwen2_5_VLProcessor", "Qwen3VLProcessor")
    marker = "<|image_pad|>"
    wrappers = ("<|vision_start|>", "<|vision_end|>")
    token_types = "mm_token_type_ids"
    has_grid_positions = True
    shields_tower = True

    def count(self, height: int, width: int) -> int:
        processor = self.image_processor
        if not processor.do_resize:
            cell = processor.patch_size * processor.merge_size
            if height % cell or width % cell:
                raise PictureError(f"is {width} by {height}, but without do_resize {cell} must divide both")
            return height * width // cell**2
        if max(height, width) > MAX_RATIO * min(height, width):
            raise PictureError(f"is {width} by {height}: Qwen takes sides of at most {MAX_RATIO} to 1")
        return int(processor.get_number_of_image_patches(height, width, {})) // processor.merge_size**2

    def count_processed(self, arrays: Arrays, height: int, width: int) -> int:
        rows, columns = self.grid(arrays)
        return rows * columns

    def split(self, arrays: Arrays) -> list[Arrays]:
        pixels, grids = arrays["pixel_values"], arrays["image_grid_thw"].reshape(-1, 3)
        pixels, ends = pixels.reshape(-1, pixels.shape[-1]), grids.prod(1).cumsum()
        if len(pixels) != ends[-1]:
            raise PictureError(f"have {len(pixels):,} patches, but their image_grid_thw has {ends[-1]:,}")
        parts = zip(np.split(pixels, ends[:-1]), grids, strict=True)
        return [{"pixel_values": patches, "image_grid_thw": grid[None]} for patches, grid in parts]

    def grid(self, arrays: Arrays) -> tuple[int, int]:
        _, rows, columns = (arrays["image_grid_thw"][0] // self.image_processor.merge_size).tolist()
        return rows, columns

    def by_channel(self, values: np.ndarray) -> np.ndarray:
        return values.repeat(self.image_processor.temporal_patch_size * self.image_processor.patch_size**2)

    def small_sizes(self) -> list[tuple[int, int]]:
        cell = self.image_processor.patch_size * self.image_processor.merge_size
        return [(2 * cell, 3 * cell), (4 * cell, 2 * cell)]


MAX_SIDE = 4096
FENCE, WHOLE = "<fake_token_around_image>", "<global-img>"


class Idefics3Family(PictureFamily):
    """Idefics3 and SmolVLM: a picture becomes square tiles, and one more tile that shows all of it."""

    name = "idefics3"
    processors = ("Idefics3Processor", "SmolVLMProcessor")
    has_batch_axis = True
    shields_tower = True
    small_settings: ClassVar = {"do_resize": False, "do_image_splitting": False}

    @classmethod
    def read_options(cls, parts: ProcessorParts) -> dict[str, Any]:
        return {"image_seq_len": parts.settings.get("image_seq_len", 169)}

    def count(self, height: int, width: int) -> int:
        return (math.prod(self._tiles(height, width)) + 1) * self.options["image_seq_len"]

    def expand(self, height: int, width: int) -> str:
        rows, columns = self._tiles(height, width)
        tile = self.info.marker * self.options["image_seq_len"]
        lines = [
            "".join(f"{FENCE}<row_{row + 1}_col_{column + 1}>{tile}" for column in range(columns))
            for row in range(rows)
        ]
        return "\n".join([*lines, *[""] * bool(rows), f"{FENCE}{WHOLE}{tile}{FENCE}"])

    def process(self, image: "Image", **settings: Any) -> Arrays:
        # All tiles are whole squares, so padding would only add a mask of ones.
        (tiles,) = self.image_processor([[image]], do_pad=False, **settings)["pixel_values"]
        return {"pixel_values": np.stack(tiles)}

    def count_processed(self, arrays: Arrays, height: int, width: int) -> int:
        return len(arrays["pixel_values"]) * self.options["image_seq_len"]

    def by_channel(self, values: np.ndarray) -> np.ndarray:
        return values[:, None, None]

    def _tiles(self, height: int, width: int) -> tuple[int, int]:
        """Rows and columns, or zeros for a picture of one tile.

        The processor's own count is wrong where a tile's side does not divide the longest edge. To round as
        its resizing does, this divides by the same floats.
        """
        processor = self.image_processor
        if not processor.do_image_splitting:
            return 0, 0
        size, side = processor.size, processor.max_image_size["longest_edge"]
        if processor.do_resize and size.longest_edge:
            scaled = _with_long_side(height, width, size.longest_edge)
            short = int(width < height)
            scaled[short] = max(scaled[short] + scaled[short] % 2, 1)
            height, width = scaled
            if max(scaled) > MAX_SIDE:
                height, width = (max(each, 1) for each in _with_long_side(height, width, MAX_SIDE))
        elif processor.do_resize:
            height, width = size.height, size.width
        long = math.ceil(max(height, width) / side) * side
        rows, columns = (math.ceil(each / side) for each in _with_long_side(height, width, long))
        return (rows, columns) if rows * columns > 1 else (0, 0)


def _with_long_side(height: int, width: int, side: int) -> list[int]:
    ratio = width / height
    return [int(side / ratio), side] if width >= height else [side, int(side * ratio)]


class LlavaFamily(PictureFamily):
    """Every picture is brought to one size, with a placeholder for each patch."""

    name = "llava"
    processors = ("LlavaProcessor",)

    @classmethod
    def read_options(cls, parts: ProcessorParts) -> dict[str, Any]:
        settings, images = parts.settings, parts.image_processor
        if not settings.get("patch_size"):
            raise ConfigError("This LLaVA processor has no patch_size. Set it to that of the vision tower.")
        size = images.crop_size if images.do_center_crop else images.size if images.do_resize else None
        if not (size and size.height and size.width):
            raise ConfigError("This LLaVA processor leaves pictures in many sizes. Set do_center_crop.")
        drops_one = settings.get("vision_feature_select_strategy") == "default"
        return {
            "patch_size": settings["patch_size"],
            "extra_tokens": settings.get("num_additional_image_tokens", 0) - drops_one,
            "sides": [size.height, size.width],
        }

    def count(self, height: int, width: int) -> int:
        return self._count(*self.options["sides"])

    def count_processed(self, arrays: Arrays, height: int, width: int) -> int:
        return self._count(*arrays["pixel_values"].shape[-2:])

    def by_channel(self, values: np.ndarray) -> np.ndarray:
        return values[:, None, None]

    def _count(self, height: int, width: int) -> int:
        patch = self.options["patch_size"]
        return (height // patch) * (width // patch) + self.options["extra_tokens"]


class Gemma3Family(PictureFamily):
    """Every picture has the same number of placeholders, which all see each other."""

    name = "gemma3"
    processors = ("Gemma3Processor",)
    token_types = "token_type_ids"
    attends_both_ways = True

    @classmethod
    def read_options(cls, parts: ProcessorParts) -> dict[str, Any]:
        if parts.image_processor.do_pan_and_scan:
            raise ConfigError(
                "Gemma 3's pan-and-scan is not supported, so pictures would get no crops. Set "
                + Option("prepare.picture_settings", {"do_pan_and_scan": False})
                + "."
            )
        return {
            "marker": parts.tokenizer.boi_token,
            "placeholder": parts.tokenizer.image_token,
            "closer": parts.tokenizer.eoi_token,
            "image_seq_length": parts.settings.get("image_seq_length", 256),
        }

    def count(self, height: int, width: int) -> int:
        return self.options["image_seq_length"]

    def expand(self, height: int, width: int) -> str:
        placeholders = self.options["placeholder"] * self.count(height, width)
        return f"\n\n{self.info.marker}{placeholders}{self.options['closer']}\n\n"

    def process(self, image: "Image", **settings: Any) -> Arrays:
        return {"pixel_values": super().process(image, **settings)["pixel_values"]}

    def by_channel(self, values: np.ndarray) -> np.ndarray:
        return values[:, None, None]


PictureFamily.registry.built_in = {
    family.name: family for family in (QwenFamily, Idefics3Family, LlavaFamily, Gemma3Family, UnknownFamily)
}


def family_of(processor: Any) -> PictureFamily:
    """The adapter for a transformers processor or its `ProcessorParts`. Users' adapters come first."""
    parts = processor if isinstance(processor, ProcessorParts) else ProcessorParts.of(processor)
    return (PictureFamily.registry.for_processor(parts.kind) or UnknownFamily).of(parts)


def info_for_model(config: Any) -> ProcessorInfo | None:
    """A processor whose results have the shapes that a model of a built-in family takes; or None.

    That serves for pictures which are processed already. Its scaling need not be the model's.
    """
    name, vision = getattr(config, "model_type", None), getattr(config, "vision_config", None)
    options: dict[str, Any] = {}
    settings: dict[str, Any]
    if vision is None:
        return None
    if name in ("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe"):
        family, processor = QwenFamily.name, "Qwen2VLImageProcessor"
        settings = {"patch_size": vision.patch_size, "temporal_patch_size": vision.temporal_patch_size}
        settings |= {"merge_size": vision.spatial_merge_size, "do_resize": False}
    elif name in ("idefics3", "smolvlm"):
        family, processor = Idefics3Family.name, "Idefics3ImageProcessor"
        settings = {"max_image_size": {"longest_edge": vision.image_size}}
        options = {"image_seq_len": (vision.image_size // vision.patch_size) ** 2 // config.scale_factor**2}
    elif name == "gemma3":
        family, processor = Gemma3Family.name, "Gemma3ImageProcessor"
        settings = {"size": {"height": vision.image_size, "width": vision.image_size}}
        options = {"image_seq_length": config.mm_tokens_per_image}
    elif name == "llava" and vision.model_type in ("clip_vision_model", "siglip_vision_model"):
        family, processor, side = LlavaFamily.name, "CLIPImageProcessor", vision.image_size
        settings = {"size": {"shortest_edge": side}, "crop_size": {"height": side, "width": side}}
        extra = (vision.model_type == "clip_vision_model") - (
            config.vision_feature_select_strategy == "default"
        )
        options = {"patch_size": vision.patch_size, "extra_tokens": extra, "sides": [side, side]}
    else:
        return None
    return ProcessorInfo(
        family=family,
        image_processor=processor,
        settings=settings,
        placeholder_id=config.image_token_id,
        options=options,
    )


def open_family(info: ProcessorInfo) -> PictureFamily:
    """The adapter that shards were written with."""
    return PictureFamily.registry.named(info.family)(info)
