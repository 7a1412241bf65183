"""Maps JSDL's architecture and operating system names to those of `uname` and schedulers."""

lazy from collections.abc import Sequence

from hpcnb.errors import Error, format_suggestion

# Names are case-insensitive. INTEL, SGI, OSX and the like are HTCondor's.
_X86_32_ALIASES = ("i386", "i686", "INTEL")
_ARCHITECTURE_ALIASES = {
    "x86": ("x86_64", *_X86_32_ALIASES),
    "x86_32": _X86_32_ALIASES,
    "x86_64": ("x86_64",),
    "arm": ("aarch64", "arm64", "armv7l"),
    "powerpc": ("ppc64le", "ppc64", "ppc"),
    "sparc": ("sparc64", "SUN4u", "SUN4x"),
    "ia64": ("ia64",),
    "mips": ("mips", "mips64", "SGI"),
    "parisc": ("parisc", "HPPA1", "HPPA2"),
}
_OPERATING_SYSTEM_ALIASES = {
    "linux": ("Linux",),
    "macos": ("Darwin", "macOS", "OSX"),
    "freebsd": ("FreeBSD",),
    "netbsd": ("NetBSD",),
    "openbsd": ("OpenBSD",),
    "solaris": ("SunOS", "SOLARIS"),
    "sunos": ("SunOS", "SOLARIS"),
    "aix": ("AIX",),
    "hpux": ("HP-UX", "HPUX"),
}


def machines(architecture: str | None) -> tuple[str, ...]:
    """Return the machine names that satisfy `architecture`, or () for None."""
    return _look_up_aliases("architecture", _ARCHITECTURE_ALIASES, architecture)


def systems(operating_system: str | None) -> tuple[str, ...]:
    """Return the system names that satisfy `operating_system`, or () for None."""
    return _look_up_aliases("operating_system", _OPERATING_SYSTEM_ALIASES, operating_system)


def is_name_allowed(name: str, allowed_names: Sequence[str]) -> bool:
    """Return whether `name` is in `allowed_names`, ignoring case. An empty list allows any name."""
    return not allowed_names or name.lower() in map(str.lower, allowed_names)


def _look_up_aliases(
    field: str, alias_table: dict[str, tuple[str, ...]], name: str | None
) -> tuple[str, ...]:
    if name is None:
        return ()
    exact_names = {alias.lower(): (alias,) for group in alias_table.values() for alias in group}
    aliases_by_name = exact_names | alias_table
    key = str(name).strip().lower()
    if key not in aliases_by_name:
        suggestion = format_suggestion(key, aliases_by_name)
        raise Error(
            f"{field} {name!r} is not supported (valid names: {', '.join(alias_table)}){suggestion}"
        )
    return aliases_by_name[key]
