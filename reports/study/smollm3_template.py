"""Print SmolLM3's chat template, mended so that a conversation with tools can be replayed.

The model's own template drops the assistant's past tool calls, and llama-server then parses no new ones.
It also prints today's date, which would give each day's run another prompt.

usage: python smollm3_template.py MODEL_FOLDER > smollm3.jinja
"""

import sys
from pathlib import Path

PAST_CALLS = r"""{{- content.lstrip("\n") -}}
{%- for call in message.tool_calls or [] -%}
{{- "\n" if content or not loop.first else "" -}}
{{- '<tool_call>\n{"name": "' ~ call.function.name ~ '", "arguments": ' -}}
{{- (call.function.arguments | tojson) ~ '}\n</tool_call>' -}}
{%- endfor -%}
{{- "<|im_end|>\n" -}}"""

CHANGES = {
    r"""{{- content.lstrip("\n") + "<|im_end|>\n" -}}""": PAST_CALLS,
    "(tool | string)": "(tool | tojson)",
    'strftime_now("%d %B %Y")': '"25 December 2026"',
    "{% generation %}": "",
    "{% endgeneration %}": "",
}

template = (Path(sys.argv[1]) / "chat_template.jinja").read_text(encoding="utf-8")
for old, new in CHANGES.items():
    if old not in template:
        sys.exit(f"The template has changed: it no longer holds {old}")
    template = template.replace(old, new)
print(template, end="")
