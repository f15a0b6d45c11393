"""A toy kind of media. As a plugin of pytest, it enters the table of kinds before any module reads that."""

import numpy as np

from streampack.media import kinds
from streampack.media.kind import (
    CLIP_CAP,
    Header,
    MediaError,
    MediaExpander,
    MediaKind,
    MediaProcessor,
    Processed,
)
from streampack.media.processor import FamilyInfo, ProcessorInfo
from tests.media.pictures.processors import TOKENS

MARKER = "<end_of_utterance>"
TONE = 256 + TOKENS.index(MARKER)
INFO = ProcessorInfo(
    others={"tones": FamilyInfo(family="tones", marker=MARKER, placeholder_id=TONE, settings={})}
)


class ToneKind(MediaKind):
    """A tone is some bytes, with a placeholder for each. Only Qwen takes it."""

    noun, plural, decoded_form, record_name = "tone", "tones", "arrays", "beep"
    size_names, size_words = ("levels",), ("long",)
    extensions, max_bytes, mark = ("beep",), 100, "\ufffe"
    cap = CLIP_CAP

    def recognises(self, value):
        return False

    def measure(self, payload):
        if 255 in payload:
            raise MediaError("is too loud")
        return Header("bin", (len(payload),))

    def expander(self, parts, config):
        return ToneExpander() if parts.kind.startswith("Qwen") else None

    def costs(self, tokens, info):
        return np.full_like(tokens, 1000)

    def describe(self, size):
        return f"{size[0]} levels"

    def preview(self, payload):
        return f"<i>{list(payload)}</i>"

    def decode(self, payload, size):
        if (len(payload),) != size:
            raise MediaError("is cut short")
        return np.frombuffer(payload, np.uint8)

    def is_decoded(self, value):
        return isinstance(value, np.ndarray)

    def sets_positions(self, argument):
        return False

    def processor(self, info):
        return self.placeholder_id(info) and ToneProcessor()


TONE_KIND = ToneKind()


class ToneExpander(MediaExpander):
    def __init__(self):
        self.kind, self.family_name, self.recorded = TONE_KIND, "tones", INFO
        self.marker, self.wrappers = MARKER, ("", "")

    def expand(self, header):
        return MARKER * header.size[0], header.size[0]


class ToneProcessor(MediaProcessor):
    kind, family_name, placeholder_id = TONE_KIND, "tones", TONE
    is_known, attends_both_ways, shields_encoder = True, False, True

    @property
    def examples(self):
        return [self.process(np.zeros(count, np.uint8), (count,), range(count)) for count in (2, 3)]

    def process(self, decoded, stored_size, places):
        return Processed({"levels": decoded}, len(places), cost=1000, grid=(len(places),))

    def add_inputs(self, inputs, spans):
        inputs |= spans.tensors | {"tone_slots": spans.firsts.tolist()}


kinds.KINDS += (TONE_KIND,)
