"""A folder's tokenizer as Transformers puts it together, from `tokenizer_config.json` and the files around it."""

import dataclasses
import json
from typing import Any, NamedTuple

import tokenizers
from etils import epath

from transformer_jax.data.tokenizers.tokenizer import HuggingFace, Marian, Tokenizer
from transformer_jax.errors import UserError
from transformer_jax.files import read_json
from transformer_jax.huggingface.family import Settings, require_defaults
from transformer_jax.huggingface.tokenizer_classes import AS_IT_IS, CLASSES, build, require_files
from transformer_jax.huggingface.tokenizer_files import TIDY_BPE, wrap, wrapping

_DEFAULT_CLASSES = {"gpt2": "GPT2Tokenizer", "t5": "T5Tokenizer", "marian": "MarianTokenizer"}
_DEFAULT_CLASSES |= {"gpt_neox": "GPTNeoXTokenizer", "qwen3": "Qwen2Tokenizer", "gemma2": "GemmaTokenizer"}
# For these types Transformers passes over the class that a folder names.
_FORCED_CLASSES = {"qwen2": "Qwen2Tokenizer", "mistral": AS_IT_IS, "mixtral": AS_IT_IS}
_ROLES = tuple(f"{role}_token" for role in ("bos", "eos", "unk", "sep", "pad", "cls", "mask"))
_PASSED_ON = ("chat_template", "response_template", "chat_control_tokens", "padding_side", "source_lang", "target_lang")


class Found(NamedTuple):
    """A tokenizer whose start and end the model's config has yet to decide.

    Attributes:
      before: the ids that Transformers puts before a text.
      after: those that it puts after it.
      roles: the ids of `bos_token`, `eos_token` and the like.
    """

    tokenizer: Tokenizer
    before: list[int]
    after: list[int]
    roles: dict[str, int]


def optional_json(path: epath.Path) -> Settings:
    return read_json(path) if path.exists() else {}


def _text(token: Any) -> str:
    return token["content"] if isinstance(token, dict) else token


def _named(settings: Settings) -> Settings:
    """The special tokens that have a name, in the order in which they get their ids."""
    extra = settings.get("extra_special_tokens")
    tokens = {role: settings.get(role) for role in _ROLES} | {n: x for n, x in settings.items() if n.endswith("_token")}
    tokens |= extra if isinstance(extra, dict) else {}
    return {name: token for name, token in tokens.items() if isinstance(token, str | dict)}


def named_tokens(settings: Settings) -> dict[str, str]:
    return {role: _text(token) for role, token in _named(settings).items()}


def _listed(settings: Settings) -> list[Any]:
    extra = settings.get("extra_special_tokens")
    return extra if isinstance(extra, list) else []


def _settings(folder: epath.Path, content: Settings) -> Settings:
    """`tokenizer_config.json` with what the other files add to it. `content` is that of `tokenizer.json`."""
    settings = optional_json(folder / "tokenizer_config.json")
    templates = {path.stem: path for path in sorted(folder.glob("additional_chat_templates/*.jinja"))}
    if (folder / "chat_template.jinja").exists():
        templates["default"] = folder / "chat_template.jinja"
    if texts := [{"name": name, "template": path.read_text("utf-8")} for name, path in templates.items()]:
        settings["chat_template"] = texts[0]["template"] if list(templates) == ["default"] else texts
    settings["extra_special_tokens"] = settings.get("extra_special_tokens") or settings.get("additional_special_tokens")
    if "added_tokens_decoder" not in settings:  # It is the newer form of all that follows.
        settings |= optional_json(folder / "special_tokens_map.json")
        special = {_text(token) for token in [*_named(settings).values(), *_listed(settings)]}
        settings["added_tokens_decoder"] = {
            token: {"content": text, "special": text in special}
            for text, token in optional_json(folder / "added_tokens.json").items()
        } | {token["id"]: token for token in content.get("added_tokens", [])}
    return settings


def _added_tokens(settings: Settings, present: set[str]) -> list[Any]:
    """The tokens that are never cut, in the order of their ids."""
    named, tokens = _named(settings), {}
    roles = {_text(token) for token in named.values()}
    for _, token in sorted(settings["added_tokens_decoder"].items(), key=lambda item: int(item[0])):
        tokens[token["content"]] = token | {"special": token.get("special", False) or token["content"] in roles}
    for token in [*named.values(), *(_listed(settings) or settings.get("additional_special_tokens") or [])]:
        if _text(token) not in present:
            tokens.setdefault(_text(token), {"special": True} | (token if isinstance(token, dict) else {}))
    flags = ("single_word", "lstrip", "rstrip", "normalized", "special")
    return [tokenizers.AddedToken(text, **{n: x[n] for n in flags if n in x}) for text, x in tokens.items()]


def _class(folder: epath.Path, model: Settings, settings: Settings, content: Settings) -> str:
    forced = "transformer_jax" not in model and _FORCED_CLASSES.get(model["model_type"])
    named = forced or settings.get("tokenizer_class") or model.get("tokenizer_class")
    named = named or _DEFAULT_CLASSES.get(model["model_type"], AS_IT_IS)
    kind = named.removesuffix("Fast")
    if kind == "TokenizersBackend" or (kind == "LlamaTokenizer" and '"ByteLevel"' in json.dumps(content)):
        return AS_IT_IS
    if kind not in (*CLASSES, AS_IT_IS, "MarianTokenizer"):
        raise UserError(
            f"{folder} has the tokenizer_class {named}, whose rules are not known here.",
            "If its tokenizer.json is right as it stands, set tokenizer_class to PreTrainedTokenizerFast.",
        )
    return kind


def _marian(folder: epath.Path, settings: Settings) -> Found:
    require_files(folder, "MarianTokenizer", Marian.file_names)
    usual = {"eos_token": "</s>", "unk_token": "<unk>", "pad_token": "<pad>"}
    named = named_tokens(settings)
    require_defaults(settings | named, separate_vocabs=False, sp_model_kwargs={}, **usual)
    ids = read_json(folder / "vocab.json")
    if added := [token.content for token in _added_tokens(settings, set()) if token.content not in usual.values()]:
        raise UserError(
            f"{folder} has the added token {added[0]!r}, which a Marian tokenizer cannot have here.",
            "Use another model.",
        )
    tokenizer = Marian({name: (folder / name).read_bytes() for name in Marian.file_names}, 0, 0)
    tokenizer.encode(["a"])  # A damaged file shows now.
    return Found(tokenizer, [], [ids["</s>"]], {role: ids[piece] for role, piece in usual.items() if piece in ids})


def _fast(folder: epath.Path, kind: str, settings: Settings, content: Settings, vocab_size: int) -> Found:
    fast = build(folder, kind, content, settings)
    present = {token.content for token in fast.get_added_tokens_decoder().values()}
    added, room = [], vocab_size - fast.get_vocab_size()
    for token in _added_tokens(settings, present):
        is_new = fast.token_to_id(token.content) is None
        room -= is_new
        if room >= 0 or not is_new:  # A token with no embedding, often a pad, can only be read as plain text.
            added.append(token)
    fast.add_tokens(added)
    if kind == "Qwen2Tokenizer":  # It forgets how its special tokens treat the spaces around them.
        special = map(_text, [*_named(settings).values(), *_listed(settings)])
        fast.add_special_tokens([text for text in special if fast.token_to_id(text) is not None])
    ids = {role: fast.token_to_id(_text(token)) for role, token in _named(settings).items()}
    roles = {role: token for role, token in ids.items() if token is not None}
    if kind == "T5Tokenizer":
        wrap(fast, [], [roles["eos_token"]])
    elif kind == "GPTNeoXTokenizer" and content:
        wrap(fast, [], [])
    elif not content:  # A tokenizer.json has these two settings built in.
        wrap(fast, *([roles[role]] if settings.get(f"add_{role}") and role in roles else [] for role in _ROLES[:2]))
    return Found(HuggingFace({"tokenizer.json": fast.to_str().encode()}, 0, 0), *wrapping(fast), roles)


def read_tokenizer(folder: epath.Path, model: Settings) -> Found:
    """`model` is the folder's `config.json`."""
    content = optional_json(folder / "tokenizer.json")
    try:
        settings = _settings(folder, content)
        require_defaults(
            settings, auto_map=None, fast_tokenizer_files=None, split_special_tokens=False, fix_mistral_regex=False
        )
        kind = _class(folder, model, settings, content)
        if kind == "MarianTokenizer":
            found = _marian(folder, settings)
        else:
            found = _fast(folder, kind, settings, content, model["vocab_size"])
    except UserError:
        raise
    except Exception as error:  # The tokenizers library raises nothing more specific.
        raise UserError(f"The tokenizer in {folder} is damaged: {error!r}", "Download or copy it again.") from None
    is_bpe = b'"model":{"type":"BPE"' in found.tokenizer.files.get("tokenizer.json", b"")
    tidies = settings.get("clean_up_tokenization_spaces") and (not is_bpe or settings.get(TIDY_BPE))
    passed_on = {name: settings[name] for name in _PASSED_ON if settings.get(name)}
    passed_on |= {role: _text(token) for role, token in _named(settings).items() if role in found.roles}
    extras: Any = {"tidies_spaces": bool(tidies), "passed_on": {"tokenizer_config.json": passed_on}}
    return found._replace(tokenizer=dataclasses.replace(found.tokenizer, **extras))
