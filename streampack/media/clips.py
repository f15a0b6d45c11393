"""What videos and sounds share: families of models, a range of time, and how FFmpeg gets their files."""

import functools
from collections.abc import Mapping
from typing import Annotated, Any, BinaryIO, ClassVar, Generic, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, PositiveFloat, ValidationError

from streampack.media.families import Registry
from streampack.media.kind import CLIP_CAP, MediaError, MediaExpander, MediaKind, MediaProcessor, PlacedSpans
from streampack.media.processor import FamilyInfo, ProcessorInfo

LATE_SECONDS = 1  # by which a range may end after its file, as annotations often do
_Family = TypeVar("_Family", bound=Any)


class ClipExpander(MediaExpander, Generic[_Family]):
    _family: _Family

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Registers the family, which a worker that stores clips may not have done."""
        vars(self).update(state)
        self._family.registry.registered.setdefault(self.family_name, type(self._family))


class ClipProcessor(MediaProcessor, Generic[_Family]):
    """It takes all that it knows from a family of models, and is pickled as that family's settings."""

    is_known, attends_both_ways = True, False

    def __init__(self, kind: MediaKind, family: _Family) -> None:
        self.kind, self.family, self.family_name = kind, family, family.name
        self.placeholder_id, self.shields_encoder = family.info.placeholder_id, family.shields_tower
        self.model_settings = family.model_settings

    def __reduce__(self) -> tuple[object, ...]:
        return self.kind.processor, (ProcessorInfo(others={self.kind.plural: self.family.info}),)

    def add_inputs(self, inputs: dict[str, Any], spans: PlacedSpans) -> None:
        self.family.add_inputs(inputs, spans)


class ClipKind(MediaKind, Generic[_Family]):
    """A kind whose items last some time, and whose decoder reads a user's file in place."""

    max_bytes = 2 << 30
    cap = CLIP_CAP
    tag_may_be_text = is_read_in_place = may_get_stuck = True
    registry: ClassVar[Registry[Any]]  # of its families
    processor_class: ClassVar[type[ClipProcessor[Any]]]

    def processor(self, info: ProcessorInfo) -> ClipProcessor[_Family] | None:
        return self._processor(info) if self.plural in info.others else None

    def _processor(self, info: ProcessorInfo) -> ClipProcessor[_Family]:
        return _open_processor(self, info.others[self.plural].model_dump_json())


@functools.lru_cache(16)
def _open_processor(kind: ClipKind[Any], recorded: str) -> ClipProcessor[Any]:
    info = FamilyInfo.model_validate_json(recorded)
    return kind.processor_class(kind, kind.registry.named(info.family)(info))


class ClipOptions(BaseModel):
    """What a record says of one clip. Times are in seconds."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    start: Annotated[float, Field(ge=0)] = 0
    end: PositiveFloat | None = None

    @classmethod
    def read(cls, given: Mapping[str, Any]) -> Self:
        try:
            return cls(**given)
        except ValidationError as error:
            fault = error.errors()[0]
            raise MediaError(
                f"has the {fault['loc'][0]} {fault['input']!r:.40}: {fault['msg'].lower()}"
            ) from None


class Nameless:
    """FFmpeg gets only the bytes of a file, and so can make nothing of its name or its folder."""

    def __init__(self, file: BinaryIO) -> None:
        self.read, self.tell, self._file = file.read, file.tell, file

    def seek(self, offset: int, whence: int = 0) -> int:
        try:
            return self._file.seek(offset, whence)
        except (OSError, ValueError, OverflowError):  # a damaged file asks for any place
            return -1
