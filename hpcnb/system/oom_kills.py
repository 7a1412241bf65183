"""The kernel's count of processes that it killed for exceeding a cgroup's memory limit."""

import re

from hpcnb.system.files import read_tail


def count_oom_kills(root: str = "") -> int:
    """Return the count of this process's cgroup, or 0 if it has no memory controller."""
    for line in read_tail(f"{root}/proc/self/cgroup", None).splitlines():
        _, controllers, path = line.split(":", 2)
        if "memory" in controllers.split(","):
            events_path = f"memory{path}/memory.oom_control"
        elif not controllers:
            events_path = f"{path}/memory.events"
        else:
            continue
        text = read_tail(f"{root}/sys/fs/cgroup/{events_path}", None)
        if match := re.search(r"^oom_kill ([0-9]+)$", text, re.MULTILINE):
            return int(match[1])
    return 0
