"""What the allocator has given one run."""

import msgspec


class ResourceGrant(msgspec.Struct, frozen=True, gc=False):
    """What a run's process must be given, so that it uses only its own resources."""

    variables: dict[str, str] = {}  # they override the run's environment
    cpu_ids: tuple[int, ...] = ()  # its CPU affinity, or () to inherit the engine's


NO_GRANT = ResourceGrant()
