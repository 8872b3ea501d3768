"""Chat templates: the Jinja text that lays a conversation out, as transformers keeps it beside a tokenizer."""

import datetime
import re
import resource
import signal
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from codsworth.errors import UserError, first_line

TEMPLATE_FILE = "chat_template.jinja"
# ChatML, which every server knows, with tools and reasoning in Hermes' and Qwen's form. With the generation block,
# transformers finds the same mask as we do.
_CHATML = r"""{{- bos_token }}
{%- if tools %}
    {{- '<|im_start|>system\n<tools>\n' }}
    {%- for tool in tools %}{{- tool | tojson }}{{- '\n' }}{%- endfor %}
    {{- '</tools><|im_end|>\n' }}
{%- endif %}
{%- for message in messages %}
    {{- '<|im_start|>' + message['role'] + '\n' }}
    {%- if message['role'] == 'assistant' %}
        {%- generation %}
        {%- if message['reasoning_content'] %}{{- '<think>' + message['reasoning_content'] + '</think>' }}{%- endif %}
        {{- message['content'] or '' }}
        {%- for call in message['tool_calls'] or [] %}
            {%- set arguments = call['function']['arguments'] or {} %}
            {{- '<tool_call>\n{"name": "' + call['function']['name'] + '", "arguments": ' }}
            {{- arguments if arguments is string else arguments | tojson }}
            {{- '}\n</tool_call>' }}
        {%- endfor %}
        {{- '<|im_end|>' }}
        {%- endgeneration %}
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
SECONDS, MEMORY, CHARACTERS = 5, 2**29, 5_000_000  # the limits on laying out one conversation
Message = dict[str, Any]  # as transformers takes it: a role, and a content, tool_calls, reasoning_content, ...


class Refused(Exception):
    """A template cannot lay a conversation out. This says why, as a phrase whose subject is the template."""


class Drops(Refused):
    """It can, but only by leaving something out."""


class Template(NamedTuple):
    text: str
    tokens: tuple[str, ...]  # the special tokens that it writes, which a tokenizer gets if it lacks them

    @staticmethod
    def written_as(text: str) -> "Template":
        return Template(text, tuple(dict.fromkeys(_TOKEN.findall(text))))

    def render(self, messages: Sequence[Message], variables: Mapping[str, Any], then_answer: bool = False) -> str:
        """In transformers' sandbox, since a template is a stranger's code. `variables` are bos_token, tools, ..."""
        from transformers.utils.chat_template_utils import render_jinja_template

        text = _TODAY.sub(lambda call: repr(_FIXED_DAY.strftime(call[2])), self.text)
        try:
            with _limited():
                (rendered,), _ = render_jinja_template(
                    [messages], chat_template=text, add_generation_prompt=then_answer, **variables
                )
            if len(rendered) > CHARACTERS:
                raise MemoryError
        except (TimeoutError, MemoryError):
            raise UserError(
                f"The chat template goes over its limit of {SECONDS} s, {MEMORY >> 20} MiB or {CHARACTERS:,} "
                "characters for one conversation. Mend it, or set data.chat_template=default."
            ) from None
        except Exception as error:
            line = f" in its line {error.lineno}" if hasattr(error, "lineno") else ""
            raise Refused(f'fails{line} with "{first_line(error)}"') from None
        return rendered


@contextmanager
def _limited() -> Iterator[None]:
    """The sandbox bounds neither time nor memory, so the kernel does. Signals reach only the main thread."""

    def time_out(*_: object) -> None:
        raise TimeoutError

    with ExitStack() as undo:
        with suppress(OSError, ValueError), open("/proc/self/statm", "rb", buffering=0) as pages:
            before = resource.getrlimit(resource.RLIMIT_AS)
            in_use = int(pages.read().split()[0]) * resource.getpagesize()
            resource.setrlimit(resource.RLIMIT_AS, (in_use + MEMORY, before[1]))
            undo.callback(resource.setrlimit, resource.RLIMIT_AS, before)
        if threading.current_thread() is threading.main_thread():
            undo.callback(signal.signal, signal.SIGVTALRM, signal.signal(signal.SIGVTALRM, time_out))
            signal.setitimer(signal.ITIMER_VIRTUAL, SECONDS, 0.1)  # It repeats, since Jinja may swallow the error.
            undo.callback(signal.setitimer, signal.ITIMER_VIRTUAL, 0)
        yield


DEFAULT = Template(_CHATML, ("<|im_start|>", "<|im_end|>"))


def read_template_file(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        cause = getattr(error, "strerror", None) or "it is not UTF-8"
        raise UserError(f"The chat template {path} cannot be read: {cause}. Check data.chat_template.") from None
