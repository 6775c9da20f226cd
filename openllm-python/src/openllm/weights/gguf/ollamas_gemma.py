"""What Ollama's own files of Gemma 3 leave unsaid about their text, since Ollama's code knows it."""

from openllm.weights.gguf.file import GgufFile

CHAT_TEMPLATE = """\
{%- macro written(content) -%}
  {%- if content is string -%}
    {{- content | trim -}}
  {%- else -%}
    {%- for part in content -%}
      {{- '<start_of_image>' if part.type == 'image' else part.text | trim -}}
    {%- endfor -%}
  {%- endif -%}
{%- endmacro -%}
{%- set has_system = messages[0].role == 'system' -%}
{{- bos_token -}}
{%- for message in (messages[1:] if has_system else messages) -%}
  {%- if message.role != loop.cycle('user', 'assistant') -%}
    {{- raise_exception('The user and the assistant must take turns.') -}}
  {%- endif -%}
  {{- '<start_of_turn>' + loop.cycle('user', 'model') + '\\n' -}}
  {%- if loop.first and has_system -%}
    {{- written(messages[0].content) + '\\n\\n' -}}
  {%- endif -%}
  {{- written(message.content) + '<end_of_turn>\\n' -}}
{%- endfor -%}
{%- if add_generation_prompt -%}
  {{- '<start_of_turn>model\\n' -}}
{%- endif -%}
"""


def is_ollamas_gemma3(file: GgufFile) -> bool:
    return "gemma3.vision.block_count" in file.metadata or "gemma3.rope.local.freq_base" in file.metadata
