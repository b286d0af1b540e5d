"""HTCondor's configuration syntax: settings, ``$(MACROS)``, conditions and includes."""

import codecs
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from pilotage.errors import ConfigError

MAX_FILE_BYTES = 1_000_000
MAX_VALUE_LENGTH = 100_000
MAX_DEPTH = 50
MAX_INCLUDES = 100

_SETTING = re.compile(r"([\w.+]+)\s*(=|@=|:)\s*(.*)")
_DIRECTIVE = re.compile(r"(use|include|if|elif|else|endif|error|warning)\b(?!\s*@?=)\s*(.*)", re.I)
#: A macro that has no other inside it.
_MACRO = re.compile(r"(?<!\$)\$(\w*)\(([^()$]*)\)")
_BEFORE_COMMENT = re.compile(r"""(?:"[^"]*"|'[^']*'|(?!\s#).)*""")
_DOLLAR = "\0"
_TRUTHS = {"true": True, "yes": True, "false": False, "no": False, "": False}
#: HTCondor fills these in on each node. This file is read once, where the session runs.
_OF_THE_NODE = re.compile(r"DETECTED_\w+|NUM_CPUS|MEMORY|(FULL_)?HOSTNAME|IP_ADDRESS", re.I)
_GPU_FEATURE = {
    "MACHINE_RESOURCE_INVENTORY_GPUs": (
        "$(LIBEXEC)/condor_gpu_discovery -properties $(GPU_DISCOVERY_EXTRA)"
    ),
    "ENVIRONMENT_FOR_AssignedGPUs": "GPU_DEVICE_ORDINAL=/(CUDA|OCL)// CUDA_VISIBLE_DEVICES",
    "ENVIRONMENT_VALUE_FOR_UnAssignedGPUs": "10000",
}


class Setting(NamedTuple):
    name: str
    #: With its macros not yet expanded.
    text: str
    #: The file, line and column of its value.
    place: str


class Macros:
    """The settings of a file. Only those that somebody asks for are expanded, or judged."""

    def __init__(self, path: Path) -> None:
        #: By lower-case name. The last definition counts.
        self.settings: dict[str, Setting] = {}
        self._expanded: dict[str, str] = {}
        self._includes = 0
        self._read(path)

    def value(self, name: str) -> str:
        return self._value(name, ()).replace(_DOLLAR, "$").strip()

    def _value(self, name: str, within: tuple[str, ...]) -> str:
        key = name.lower()
        if key in map(str.lower, within):
            raise ConfigError(f"these macros are circular: {' -> '.join((*within, name))}.")
        if len(within) > MAX_DEPTH:
            raise ConfigError(f"macros may be nested {MAX_DEPTH} deep at most.")
        if key not in self._expanded:
            text = self.settings[key].text if key in self.settings else ""
            self._expanded[key] = self._expand(text, (*within, name))
        return self._expanded[key]

    def _expand(self, text: str, within: tuple[str, ...] = ()) -> str:
        length = len(text)

        def replace(macro: re.Match[str]) -> str:
            nonlocal length
            value = self._call(macro[1].upper(), macro[2].strip(), within)
            length += len(value) - len(macro[0])
            _check_length(length)
            return value

        for _ in range(MAX_DEPTH):  # The innermost first, as in $(A:$(B)).
            text, count = _MACRO.subn(replace, text)
            if not count:
                break
        if unclosed := re.search(r"(?<!\$)\$\w*\([^)]{0,40}", text):
            raise ConfigError(f"the macro {unclosed[0]!r} is not closed, or holds parentheses.")
        return text

    def _call(self, function: str, argument: str, within: tuple[str, ...]) -> str:
        name, _, default = argument.partition(":")
        if function == "ENV":
            return os.environ.get(name, default).replace("$", _DOLLAR)
        if function in ("INT", "REAL"):
            expression = self._value(name, within) if name.lower() in self.settings else name
            return str(_evaluate(f"{function}({expression})"))
        if function:
            raise ConfigError(
                f"${function}() is not supported. $(), $ENV(), $INT() and $REAL() are."
            )
        if name.upper() == "DOLLAR":
            return _DOLLAR
        if name.lower() not in self.settings and not default and _OF_THE_NODE.fullmatch(name):
            raise ConfigError(
                f"$({name}) is not known here. Define it, or use an inventory script."
            )
        return self._value(name, within) or default

    def _read(self, path: Path) -> None:
        #: For each open ``if``: whether this branch counts, and whether any has.
        branches: list[tuple[bool, bool]] = []
        lines = enumerate(re.split(r"\r\n?|\n", _read_text(path)), 1)
        for number, line in _joined(lines):
            text = line.strip()
            column = len(line) - len(line.lstrip()) + 1
            live = all(counts for counts, _ in branches)
            try:
                if directive := _DIRECTIVE.fullmatch(text):
                    word, rest = directive[1].lower(), _without_comment(directive[2])
                    if word in ("if", "elif", "else", "endif"):
                        self._branch(word, rest, branches)
                    elif live:
                        self._obey(word, rest, path, f"{path}, line {number}, column {column}")
                elif found := _SETTING.fullmatch(text):
                    name, sign, value = found.groups()
                    column += found.start(3)
                    value = _until(f"@{value}", lines) if sign == "@=" else _without_comment(value)
                    if live:
                        self._define(name, value, f"{path}, line {number}, column {column}")
                elif live and not re.fullmatch(r"\[.*\]", text):  # HTCondor skips [headings] too.
                    column += len(re.split(r"(?<=\s)(?=\S)", text)[0])
                    raise ConfigError(f"expected NAME = value, not {text[:60]!r}.")
            except ConfigError as error:
                raise ConfigError(f"{path}, line {number}, column {column}: {error}") from None
        if branches:
            raise ConfigError(f"{path}: an 'if' has no 'endif'.")

    def _define(self, name: str, text: str, place: str) -> None:
        name = re.sub(r"^STARTD\.", "", name, flags=re.I)
        earlier = self.settings.get(name.lower(), Setting(name, "", place))
        # In its own definition, a macro stands for what it was before.
        itself = re.compile(rf"\$\({re.escape(name)}(?::([^()]*))?\)", re.I)
        _check_length(len(itself.findall(text)) * len(earlier.text))
        text = itself.sub(lambda macro: earlier.text or macro[1] or "", text)
        self.settings[name.lower()] = Setting(earlier.name, text, place)
        self._expanded.clear()

    def _obey(self, word: str, rest: str, path: Path, place: str) -> None:
        kind, colon, argument = (part.strip() for part in rest.partition(":"))
        if not colon:
            raise ConfigError(f"expected a colon, as in 'use feature : gpus', after {word!r}.")
        if word == "error":
            raise ConfigError(argument)
        if word == "include":
            self._include(kind.lower(), path.parent / self._expand(argument))
        gpus = re.search(r"(?:^|[\s,])gpus\b\s*(?:\((.*?)\))?", argument, re.I)
        if word == "use" and kind.lower() == "feature" and gpus:
            for name, text in _GPU_FEATURE.items():
                self._define(name, text.replace("-properties", gpus[1] or "-properties"), place)

    def _include(self, kind: str, path: Path) -> None:
        if kind not in ("", "ifexist") or path.name.endswith("|"):
            raise ConfigError("a command cannot be included. Put its output in a file.")
        self._includes += 1
        if self._includes > MAX_INCLUDES:
            raise ConfigError(f"more than {MAX_INCLUDES} files are included. Is one circular?")
        if path.exists() or not kind:
            self._read(path)

    def _branch(self, word: str, condition: str, branches: list[tuple[bool, bool]]) -> None:
        if word != "if" and not branches:
            raise ConfigError(f"this {word!r} has no 'if'.")
        taken = word != "if" and branches.pop()[1]
        if word != "endif":
            live = not taken and all(counts for counts, _ in branches)
            counts = live and (word == "else" or self._holds(condition))
            branches.append((counts, taken or counts))

    def _holds(self, condition: str) -> bool:
        if negated := re.fullmatch(r"!\s*([^!]*)", condition):
            return not self._holds(negated[1])
        if defined := re.fullmatch(r"defined\b\s*(.*)", condition, re.I):
            if "$" in defined[1]:
                return bool(self._expand(defined[1]).strip())
            return bool(self.settings.get(defined[1].lower(), Setting("", "", "")).text)
        if version := re.match(r"version\s*([<>=!])", condition, re.I):
            return version[1] in ">!"  # As for the newest HTCondor.
        text = self._expand(condition).strip()
        return _TRUTHS[text.lower()] if text.lower() in _TRUTHS else bool(_evaluate(text))


def _evaluate(expression: str) -> object:
    from pilotage import classad

    value = classad.evaluate(expression)
    if not isinstance(value, int | float):
        raise ConfigError(f"{expression!r} is neither a number nor a boolean.")
    return value


def _check_length(length: int) -> None:
    if length > MAX_VALUE_LENGTH:
        raise ConfigError(f"a value may grow to {MAX_VALUE_LENGTH:,} characters at most.")


def _read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"{path} cannot be read: {error.strerror}.") from None
    if len(data) > MAX_FILE_BYTES:
        raise ConfigError(f"{path} is larger than {MAX_FILE_BYTES:,} bytes, which is the limit.")
    is_wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if is_wide else "utf-8")
    except UnicodeDecodeError:
        text = data.decode("latin-1")
    if "\0" in text:
        raise ConfigError(f"{path} is not text. Save it as UTF-8.")
    return text.replace("\ufeff", "").rstrip("\x1a")


def _joined(lines: Iterator[tuple[int, str]]) -> Iterator[tuple[int, str]]:
    """Each statement, with the number of its first line. Comments may interrupt one."""
    first, parts = 0, list[str]()
    for number, line in lines:
        if line.lstrip().startswith("#"):
            continue
        first = first if parts else number
        parts.append((line.strip() if parts else line.rstrip()).removesuffix("\\"))
        if not line.rstrip().endswith("\\"):
            statement, parts = "".join(parts), []
            if statement.strip():
                yield first, statement
    if "".join(parts).strip():
        yield first, "".join(parts)


def _until(closer: str, lines: Iterator[tuple[int, str]]) -> str:
    """The lines of a ``NAME @=end`` block."""
    block: list[str] = []
    for _, line in lines:
        if line.strip() == closer:
            return " ".join(block)
        if not line.lstrip().startswith("#"):
            block.append(line)
    raise ConfigError(f"this block has no {closer!r}.")


def _without_comment(text: str) -> str:
    """HTCondor would keep a trailing comment, and make ids of its words. Nobody means that."""
    found = _BEFORE_COMMENT.match(f" {text}")
    return found[0].strip() if found else text
