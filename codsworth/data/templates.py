"""Chat templates: the Jinja text that lays a conversation out, as transformers keeps it beside a tokenizer."""

import datetime
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from codsworth.errors import UserError, first_line

TEMPLATE_FILE = "chat_template.jinja"
# ChatML, which every server knows. With the generation block, transformers finds the same mask as we do.
_CHATML = r"""{{- bos_token }}
{%- for message in messages %}
    {{- '<|im_start|>' + message['role'] + '\n' }}
    {%- if message['role'] == 'assistant' %}
        {%- generation %}{{- message['content'] + '<|im_end|>' }}{%- endgeneration %}
    {%- else %}
        {{- message['content'] + '<|im_end|>' }}
    {%- endif %}
    {{- '\n' }}
{%- endfor %}
{%- if add_generation_prompt %}
    {{- '<|im_start|>assistant\n' }}
{%- endif %}
"""
_TOKEN = re.compile(r"<\|\w+\|>")
_TODAY = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
_FIXED_DAY = datetime.datetime(2025, 1, 1)  # Some templates tell the date, and tokens must not depend on it.
Message = dict[str, str]  # a role and a content


class Refused(Exception):
    """A template cannot lay a conversation out. This says why, as a phrase whose subject is the template."""


class Template(NamedTuple):
    text: str
    tokens: tuple[str, ...]  # the special tokens that it writes, which a tokenizer gets if it lacks them

    @staticmethod
    def written_as(text: str) -> "Template":
        return Template(text, tuple(dict.fromkeys(_TOKEN.findall(text))))

    def render(self, messages: Sequence[Message], marks: Mapping[str, str], then_answer: bool = False) -> str:
        """In transformers' sandbox, since a template is a stranger's code. `marks` holds bos_token and eos_token."""
        from transformers.utils.chat_template_utils import render_jinja_template

        text = _TODAY.sub(lambda call: repr(_FIXED_DAY.strftime(call[2])), self.text)
        try:
            (rendered,), _ = render_jinja_template(
                [messages], chat_template=text, add_generation_prompt=then_answer, **marks
            )
        except Exception as error:
            line = f" in its line {error.lineno}" if hasattr(error, "lineno") else ""
            raise Refused(f'fails{line} with "{first_line(error)}"') from None
        return rendered


DEFAULT = Template.written_as(_CHATML)


def read_template_file(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        cause = getattr(error, "strerror", None) or "it is not UTF-8"
        raise UserError(f"The chat template {path} cannot be read: {cause}. Check data.chat_template.") from None
