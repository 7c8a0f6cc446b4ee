"""A small byte-level tokenizer and chat template with Gemma 4's markers."""

import string

from tokenizers import Tokenizer, decoders, models, normalizers

MARKERS = (
    *("<pad>", "<eos>", "<bos>", "<unk>", "<mask>", "<|turn>", "<turn|>", "<|think|>"),
    *("<|channel>", "<channel|>", "<|image>", "<|image|>", "<image|>"),
)
MARKER_IDS = {marker: token_id for token_id, marker in enumerate(MARKERS)}
SPACE = "\N{LOWER ONE EIGHTH BLOCK}"

TEMPLATE = r"""{{- bos_token -}}
{%- if enable_thinking -%}{{- '<|turn>system\n<|think|>\n<turn|>\n' -}}{%- endif -%}
{%- for message in messages -%}
  {%- set speakers = {'assistant': 'model', 'developer': 'system'} -%}
  {{- '<|turn>' ~ speakers.get(message.role, message.role) ~ '\n' -}}
  {%- if message.content is string -%}
    {{- message.content | trim -}}
  {%- else -%}
    {%- for part in message.content -%}
      {{- part.text | trim if part.type == 'text' else '<|image|>' -}}
    {%- endfor -%}
  {%- endif -%}
  {{- '<turn|>\n' -}}
{%- endfor -%}
{%- if add_generation_prompt -%}{{- '<|turn>model\n' -}}{%- endif -%}
"""


def byte_tokenizer() -> Tokenizer:
    characters = [SPACE, "\n", *string.ascii_letters, *string.digits, *string.punctuation]
    pieces = [*MARKERS, *(f"<0x{byte:02X}>" for byte in range(256)), *characters]
    vocabulary = {piece: token_id for token_id, piece in enumerate(pieces)}
    tokenizer = Tokenizer(models.BPE(vocabulary, [], unk_token="<unk>", byte_fallback=True))
    tokenizer.normalizer = normalizers.Replace(" ", SPACE)
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    )
    tokenizer.add_special_tokens(list(MARKERS))
    return tokenizer
