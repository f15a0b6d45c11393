"""What Streampack needs to know about a family of models that read pictures."""

from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np

from streampack.media.kind import Arrays
from streampack.media.pictures.parts import ProcessorParts, build_image_processor, describe_image_processor
from streampack.media.processor_info import ProcessorInfo

if TYPE_CHECKING:
    from PIL.Image import Image


class PictureFamily:
    """An adapter. A subclass owes `name`, `processors` and `count`; the rest suits a model like LLaVA."""

    name: ClassVar[str]  # what shards record
    processors: ClassVar[tuple[str, ...]] = ()  # the names of the family's processor classes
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
            self._image_processor = build_image_processor(self.info.image_processor, self.info.settings)
        return self._image_processor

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
