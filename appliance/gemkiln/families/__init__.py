"""What each model family's chat format spells: markers, call syntax, template fixes."""

from gemkiln.bundle.model import ChatFormatName
from gemkiln.families.chat_format import ChatFormat
from gemkiln.families.chatml.format import ChatMlFormat, QwenFormat
from gemkiln.families.gemma.format import GemmaFormat

CHAT_FORMATS: dict[ChatFormatName, type[ChatFormat]] = {
    "gemma": GemmaFormat,
    "chatml": ChatMlFormat,
    "qwen": QwenFormat,
}
