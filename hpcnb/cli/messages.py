"""Rewording the API's errors for the command line, which has flags in place of keywords."""

import re
from argparse import Namespace
lazy from collections.abc import Collection

# The first alternative skips quoted text, which is the user's.
_KEYWORD_PATTERN = re.compile(
    r"""(?<!\w)'[^'\n]*'|(?<![\w/.$-])([a-z]+(?:_[a-z]+)*)(?:=(?:"(\w+)"|(\w*)))?(?![\w/(-]|\.\w)"""
)


def reword_error(message: str, arguments: Namespace, commands: Collection[str]) -> str:
    """Replace `on_change="keep"` with `--on-change keep`, and `update_runs` with its command."""
    flag_names = re.findall(r"--([\w-]+)", arguments.format_help())

    def replace_keyword(match: re.Match[str]) -> str:
        keyword, value = match[1] or "", match[2] or match[3]
        name = keyword.replace("_", "-")
        if "_" in keyword and name in commands:
            return f"`hpcnb {name}`"
        if name not in flag_names:
            return (
                f"--set {keyword}={value}" if value == "True" and "set" in arguments else match[0]
            )
        if value is not None:
            return f"--{name}" if value in ("", "True") else f"--{name} {value}"
        is_given = getattr(arguments, keyword, None) is not None
        is_subject = message.startswith(" must ", match.end()) or "_" in keyword
        return f"--{name}" if is_given and is_subject else match[0]

    return _KEYWORD_PATTERN.sub(replace_keyword, message)
