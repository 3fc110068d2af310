"""A model's chat template. It is someone else's code, so it runs in Jinja's sandbox."""

import datetime
import functools
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

from transformer_jax.config.fields import require
from transformer_jax.data.tokenizers.tokenizer import Tokenizer
from transformer_jax.errors import UserError

Messages = Sequence[Mapping[str, Any]]


def _settings(tokenizer: Tokenizer) -> dict[str, Any]:
    return tokenizer.passed_on.get("tokenizer_config.json", {})


def template_of(tokenizer: Tokenizer) -> str:
    """Empty if the model has none."""
    found = _settings(tokenizer).get("chat_template") or ""
    return found if isinstance(found, str) else next((x["template"] for x in found if x["name"] == "default"), "")


def _refuse(message: str) -> NoReturn:
    raise ValueError(message)


@functools.lru_cache(maxsize=4)
def _compiled(template: str) -> Any:
    """With what Transformers gives a template."""
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    sandbox.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
    sandbox.globals.update(raise_exception=_refuse, strftime_now=lambda form: datetime.datetime.now().strftime(form))
    # Their `generation` tag only marks the answers, which are found otherwise here.
    plain = re.sub(r"({%[-+]?\s*)(end)?generation\b", lambda tag: tag[1] + ("endif" if tag[2] else "if true"), template)
    return sandbox.from_string(plain)


def checked(messages: Any, place: str) -> Messages:
    def is_message(one: Any) -> bool:
        return isinstance(one, Mapping) and all(isinstance(one.get(key), str) for key in ("role", "content"))

    require(
        isinstance(messages, list | tuple) and messages and all(map(is_message, messages)),
        f"{place} is not a list of messages that each have a role and a text as content.",
        'Write it as [{"role": "user", "content": "..."}, {"role": "assistant", "content": "..."}].',
    )
    return messages


def render(tokenizer: Tokenizer, messages: Messages, invite_answer: bool, place: str = "The conversation") -> str:
    """The conversation as the model reads it, start token and all. `invite_answer` begins the assistant's turn."""
    require(
        template := template_of(tokenizer),
        f"{place} needs a chat template, and the model has none.",
        "Use a chat model or its tokenizer, or write the turns as a plain prompt and completion.",
    )
    tokens = {name: text for name, text in _settings(tokenizer).items() if name.endswith("_token")}
    try:
        return _compiled(template).render(messages=list(messages), add_generation_prompt=invite_answer, **tokens)
    except Exception as error:  # A template may fail in any way, and the sandbox stops what it must not do.
        cause = f"{place} fails in the model's chat template: {type(error).__name__}: {error}"
        raise UserError(cause, "Mend the roles and their order, or the template.") from None
