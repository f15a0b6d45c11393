"""What Streampack needs to know about a family of models that read pictures."""

import functools
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np

from streampack.errors import ConfigError, require
from streampack.media.families import Family, Registry
from streampack.media.kind import Arrays
from streampack.media.pictures.opening import PictureError
from streampack.media.pictures.shortcuts import with_quick_resizing
from streampack.media.processor import (
    ProcessorInfo,
    ProcessorParts,
    build_image_processor,
    describe_image_processor,
)

if TYPE_CHECKING:
    from PIL.Image import Image


class PictureFamily(Family):
    """An adapter. A subclass owes `name`, `processors` and `count`; the rest suits a model like LLaVA."""

    registry: ClassVar[Registry["PictureFamily"]] = Registry("pictures")
    marker: ClassVar[str] = "<image>"  # unless the processor has an `image_token`
    wrappers: ClassVar[tuple[str, str] | None] = None  # tokens that the template puts around the marker
    token_types: ClassVar[str | None] = None  # the model's input that is 1 on placeholders
    attends_both_ways: ClassVar[bool] = False  # whether a picture's placeholders all see each other
    has_grid_positions: ClassVar[bool] = False  # whether positions have rows for time, height and width
    has_batch_axis: ClassVar[bool] = False  # whether the model wants an axis in front of the joined arrays
    # Whether the model keeps the text's boundaries from its vision tower, where flash attention obeys them.
    shields_tower: ClassVar[bool] = False
    small_settings: ClassVar[dict[str, Any]] = {}  # what `process` gets with the `small_sizes`

    def __init__(self, info: ProcessorInfo) -> None:
        self.info = info
        self.options: dict[str, Any] = info.options
        self._image_processor: Any = None

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.info,)

    @classmethod
    def of(cls, parts: ProcessorParts) -> Self:
        name, settings = describe_image_processor(parts.image_processor)
        marker = parts.settings.get("image_token") or cls.marker
        options = cls.read_options(parts)
        info = ProcessorInfo(
            family=cls.name,
            image_processor=name,
            settings=settings,
            marker=options.pop("marker", marker),
            placeholder_id=parts.token_id(options.get("placeholder", marker)),
            options=options,
        )
        return cls(info)

    @classmethod
    def read_options(cls, parts: ProcessorParts) -> dict[str, Any]:
        """JSON values that shards keep as `options`. `marker` and `placeholder` name unusual tokens."""
        return {}

    @property
    def image_processor(self) -> Any:
        if self._image_processor is None:
            built = build_image_processor(self.info.image_processor, self.info.settings)
            self._image_processor = with_quick_resizing(built) if self.is_built_in else built
        return self._image_processor

    @property
    def is_built_in(self) -> bool:
        """Whether Streampack knows all that its image processor does, and so may take shortcuts."""
        return self.registry.built_in.get(self.name) is type(self) and not isinstance(self, UnknownFamily)

    def count(self, height: int, width: int) -> int:
        """The placeholders of a picture of this size. A size that cannot be used is a `PictureError`."""
        raise NotImplementedError

    def expand(self, height: int, width: int) -> str:
        """The text that takes the place of the marker before tokenising."""
        return self.info.marker * self.count(height, width)

    def process(self, image: "Image", **settings: Any) -> Arrays:
        """The model's inputs for one picture. Those of several pictures are joined on their first axis."""
        return dict(self.image_processor([image], return_tensors="np", **settings))

    def count_processed(self, arrays: Arrays, height: int, width: int) -> int | None:
        """The placeholders that the result of `process` fills, or None if only the model can tell."""
        return self.count(height, width)

    def split(self, arrays: Arrays) -> list[Arrays]:
        """Cut what the image processor gives for several pictures into what `process` gives for each."""
        pixels = arrays["pixel_values"]
        if len(arrays) == 1:  # rollouts may be stacked, and padded with pictures of zeros
            return [
                {"pixel_values": each[None]} for each in pixels.reshape(-1, *pixels.shape[-3:]) if each.any()
            ]
        return [{name: array[at : at + 1] for name, array in arrays.items()} for at in range(len(pixels))]

    def grid(self, arrays: Arrays) -> tuple[int, int]:
        """With `has_grid_positions`: the rows and columns of a processed picture's placeholders."""
        raise NotImplementedError

    def by_channel(self, values: np.ndarray) -> np.ndarray | None:
        """Values for red, green and blue, shaped to broadcast against `pixel_values`.

        With that, pixels travel as bytes and are scaled on the device. None leaves it to the image processor.
        """
        return None

    def small_sizes(self) -> list[tuple[int, int]]:
        """Two sizes with few placeholders, for the probe and for a pass that has no picture."""
        return [(64, 96), (128, 64)]


TRIAL_SIZES = ((64, 64), (90, 700), (900, 400))


class UnknownFamily(PictureFamily):
    """A processor that no adapter claims. It is taken if it acts like LLaVA's; the probe tests its model.

    It asks the processor itself, so only the one that `of` gives can count and expand.
    """

    name = "unknown"
    _parts: ProcessorParts

    @classmethod
    def of(cls, parts: ProcessorParts) -> Self:
        try:
            family = super().of(parts)
            family._parts = parts
            fault = family._fault() if parts.whole else "it cannot be built without torchvision"
        except Exception as error:  # a stranger's code, given inputs that it may not expect
            fault = f"a trial failed with {type(error).__name__}: {error}"
        if fault:
            raise ConfigError(
                f"No family of models is known for {parts.kind}, and it needs an adapter: {fault}. "
                "Write one, and name it with streampack.register_family (see docs/media.md)."
            )
        counts = {f"{h}x{w}": family._count(h, w) for h, w in family.small_sizes()}
        family.info = family.info.model_copy(update={"options": counts})
        return family

    def count(self, height: int, width: int) -> int:
        """Shards keep the counts of the `small_sizes`, which are all that a loader asks for."""
        return self.options.get(f"{height}x{width}") or self._count(height, width)

    def _count(self, height: int, width: int) -> int:
        return self._ids(self.expand(height, width)).count(self.info.placeholder_id)

    def expand(self, height: int, width: int) -> str:
        return self._expansions(height, width)

    def count_processed(self, arrays: Arrays, height: int, width: int) -> None:
        return None

    @functools.cached_property
    def _expansions(self) -> Any:
        @functools.lru_cache(4096)
        def expand(height: int, width: int) -> str:
            blank = require("PIL.Image", "images").new("RGB", (width, height))
            try:
                ids = self._run(blank, self.info.marker)["input_ids"][0]
            except ValueError as error:
                raise PictureError(f"is {width} by {height}, which the processor refuses ({error})") from None
            return str(self._parts.tokenizer.decode(ids, clean_up_tokenization_spaces=False))

        return expand

    def _run(self, image: Any, text: str) -> Arrays:
        return dict(
            self._parts.whole(text=[text], images=[[image]], add_special_tokens=False, return_tensors="np")
        )

    def _ids(self, text: str) -> list[int]:
        return list(self._parts.tokenizer.encode(text, add_special_tokens=False))

    def _fault(self) -> str:
        """How the processor's results differ from what this adapter would give."""
        shapes = set()
        for height, width in TRIAL_SIZES:
            image = require("PIL.Image", "images").linear_gradient("L").resize((width, height)).convert("RGB")
            theirs, ours = self._run(image, f"a {self.info.marker} b"), self.process(image)
            if extra := theirs.keys() - {"input_ids", "attention_mask"} ^ ours.keys():
                return f"it and its image processor differ in {', '.join(sorted(extra))}"
            if any(theirs[name].shape != array.shape for name, array in ours.items()):
                return "it reshapes what its image processor gives"
            if any(np.abs(theirs[name] - array).mean() > 0.02 for name, array in ours.items()):
                return "it gives its image processor settings of its own"
            ids = self._ids(f"a {self.expand(height, width)} b")
            if ids != theirs["input_ids"][0].tolist() or self.info.placeholder_id not in ids:
                return "it does more to the text than to expand the marker into placeholders"
            shapes.add(tuple(array.shape[1:] for array in ours.values()))
        return "pictures of different sizes cannot be joined on their first axis" if len(shapes) > 1 else ""
