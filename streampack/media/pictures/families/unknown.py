"""A processor that no adapter claims. It is taken if it acts like LLaVA's; the probe tests its model."""

import functools
from typing import Any, Self

import numpy as np

from streampack.errors import ConfigError, require
from streampack.media.kind import Arrays
from streampack.media.pictures.families.family import PictureFamily
from streampack.media.pictures.opening import PictureError
from streampack.media.pictures.parts import ProcessorParts

TRIAL_SIZES = ((64, 64), (90, 700), (900, 400))


class UnknownFamily(PictureFamily):
    """It asks the processor itself, so only the one that `of` gives can count and expand."""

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
                "Write one, and name it with streampack.register_family (see docs/picture-models.md)."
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
