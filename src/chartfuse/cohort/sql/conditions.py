"""SQL conditions as text: their conjuncts, column references and literals."""

import re
from collections.abc import Callable, Mapping

from chartfuse.cohort import column_names

_TOKEN = re.compile(r"""'(?:[^']|'')*'|"[^"]*"|--[^\n]*|/\*.*?\*/|\w+(?:\.\d+)?|\S""", re.DOTALL)


def remove_comments(sql: str) -> str:
    """Return `sql` without its comments, which may name a patient."""
    return _TOKEN.sub(lambda token: " " if token[0][:2] in ("--", "/*") else token[0], sql).strip()


def split_conjuncts(sql: str | None) -> list[str]:
    """Return the operands of the top-level AND of `sql`, or `sql` alone if it has none."""
    if not sql:
        return []
    sql = remove_comments(sql)
    tokens = list(_TOKEN.finditer(sql))
    groups: list[str] = []
    top_level: list[re.Match[str]] = []
    for token in tokens:
        word = token[0].upper()
        if not groups:
            top_level.append(token)
        if word in ("(", "CASE"):
            groups.append(word)
        elif groups and (groups[-1], word) in (("(", ")"), ("CASE", "END")):
            groups.pop()
    words = [token[0].upper() for token in top_level]
    if words == ["("]:
        return split_conjuncts(sql[1:-1])
    in_between = False
    for token, word in zip(top_level, words, strict=True):
        if word == "AND" and not in_between and "OR" not in words:
            return [*split_conjuncts(sql[: token.start()]), *split_conjuncts(sql[token.end() :])]
        in_between = word == "BETWEEN" or (in_between and word != "AND")
    return [sql]


def replace_columns(sql: str, replacements: Mapping[str, str]) -> str:
    """Return `sql` with each column named in `replacements` replaced by that SQL text."""
    by_normalized_name = {
        column_names.normalize_column_name(name): text for name, text in replacements.items()
    }

    def replace_token(token: re.Match[str]) -> str:
        is_function = sql[token.end() :].lstrip().startswith("(")
        name = column_names.normalize_column_name(token[0].strip('"'))
        return token[0] if is_function else by_normalized_name.get(name, token[0])

    return _TOKEN.sub(replace_token, sql)


def find_literals(sql: str) -> list[str]:
    """Return the values of the string and number literals in `sql`."""
    tokens = _TOKEN.findall(sql)
    return [_unquote_literal(token) for token in tokens if token[0] == "'" or token[0].isdigit()]


def map_strings(sql: str, convert: Callable[[str], str]) -> str:
    """Return `sql` with `convert` applied to the value of each string literal."""

    def replace_token(token: re.Match[str]) -> str:
        if token[0][0] != "'":
            return token[0]
        return "'" + convert(_unquote_literal(token[0])).replace("'", "''") + "'"

    return _TOKEN.sub(replace_token, sql)


def _unquote_literal(literal: str) -> str:
    return literal[1:-1].replace("''", "'") if literal[0] == "'" else literal
