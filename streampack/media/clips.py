"""What videos and sounds share: a range of time, a processor, and how FFmpeg gets their files."""

from collections.abc import Mapping
from typing import Annotated, Any, BinaryIO, Generic, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, PositiveFloat, ValidationError

from streampack.media.kind import MediaError, MediaKind, MediaProcessor
from streampack.media.processor import ProcessorInfo

LATE_SECONDS = 1  # by which a range may end after its file, as annotations often do
_Family = TypeVar("_Family", bound=Any)


class ClipProcessor(MediaProcessor, Generic[_Family]):
    """It takes all that it knows from a family of models, and is pickled as that family's settings."""

    is_known, attends_both_ways = True, False

    def __init__(self, kind: MediaKind, family: _Family) -> None:
        self.kind, self.family, self.family_name = kind, family, family.name
        self.placeholder_id, self.shields_encoder = family.info.placeholder_id, family.shields_tower
        self.model_settings = family.model_settings

    def __reduce__(self) -> tuple[object, ...]:
        return self.kind.processor, (ProcessorInfo(others={self.kind.plural: self.family.info}),)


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
