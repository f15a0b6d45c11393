"""The spaces and line breaks between the parts of a message, as a processor's chat template sets them."""

from dataclasses import replace

from streampack.records.shapes.content import MARK, Conversation, Message
from streampack.records.tokenizers.template import ChatTemplate, Joint


def spaced_for(template: ChatTemplate, chat: Conversation) -> Conversation:
    """Each message stays one string, which the template renders as it would have rendered the parts."""

    def content(index: int, message: Message) -> str:
        text: str = message["content"]
        if not template.takes_picture_parts:
            return chat.with_breaks.get(index, text)
        if parts := chat.parts.get(index):  # other columns of the record may have added text around them
            return text.replace("".join(parts), _joined(parts, template.joint(message["role"])), 1)
        return text

    return replace(
        chat, messages=[each | {"content": content(at, each)} for at, each in enumerate(chat.messages)]
    )


def _joined(parts: list[str], joint: Joint) -> str:
    text = parts[0]
    for part in parts[1:]:
        if text.endswith(MARK) or part.startswith(MARK):  # the template is given these as separate parts
            text += part
        elif joint.trims:
            text = text.rstrip() + joint.separator + part.lstrip()
        else:
            text += joint.separator + part
    return text
