"""Gemma's special tokens."""

from gemkiln.families.chat_format import Markers

PAD, END_OF_TEXT, START_OF_TEXT, UNKNOWN, MASK = "<pad>", "<eos>", "<bos>", "<unk>", "<mask>"
TURN_OPEN, TURN_CLOSE = "<|turn>", "<turn|>"
THINK, THOUGHT_OPEN, THOUGHT_CLOSE = "<|think|>", "<|channel>", "<channel|>"
IMAGE_OPEN, IMAGE, IMAGE_CLOSE = "<|image>", "<|image|>", "<image|>"
TOOL_OPEN, TOOL_CLOSE = "<|tool>", "<tool|>"
CALL_OPEN, CALL_CLOSE = "<|tool_call>", "<tool_call|>"
RESULT_OPEN, RESULT_CLOSE = "<|tool_response>", "<tool_response|>"
QUOTE = '<|"|>'

MARKERS = Markers(
    # After its last call, the model opens the result itself and stops.
    ends=(END_OF_TEXT, TURN_CLOSE, RESULT_OPEN),
    turn_open=TURN_OPEN,
    turn_close=TURN_CLOSE,
    thought_open=THOUGHT_OPEN,
    thought_close=THOUGHT_CLOSE,
    thought_label="thought\n",
    call_open=CALL_OPEN,
    call_close=CALL_CLOSE,
    string_quote=QUOTE,
    # The starter's tokenizer numbers them in this order.
    all=(
        *(PAD, END_OF_TEXT, START_OF_TEXT, UNKNOWN, MASK, TURN_OPEN, TURN_CLOSE),
        *(THINK, THOUGHT_OPEN, THOUGHT_CLOSE, IMAGE_OPEN, IMAGE, IMAGE_CLOSE),
        *(TOOL_OPEN, TOOL_CLOSE, CALL_OPEN, CALL_CLOSE, RESULT_OPEN, RESULT_CLOSE, QUOTE),
    ),
)
