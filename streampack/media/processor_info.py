"""What shards record of the processor that their pictures were counted with."""

from pydantic import BaseModel, ConfigDict, Field, JsonValue


class ProcessorInfo(BaseModel):
    """All that is needed to process pictures, with no hub and no tokenizer. Equal ones give equal pixels."""

    model_config = ConfigDict(frozen=True)

    family: str
    image_processor: str = Field(pattern=r"^\w+$")  # a class of transformers, less its backend's suffix
    settings: dict[str, JsonValue]  # its arguments
    marker: str = Field(min_length=1)  # what the chat template writes for a picture
    placeholder_id: int = Field(ge=0, lt=2**31)  # the token in whose slots the model puts a picture
    options: dict[str, JsonValue] = {}  # the family's own

    def difference(self, other: "ProcessorInfo") -> str:
        """The first setting in which two differ, with both values; empty if they are equal."""
        ours, theirs = (
            {**info.model_dump(exclude={"settings", "options"}), **info.settings, **info.options}
            for info in (self, other)
        )
        for key in ours | theirs:
            if ours.get(key) != theirs.get(key):
                return f"{key} is {ours.get(key)!r} in one and {theirs.get(key)!r} in the other"
        return ""
