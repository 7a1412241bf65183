"""Dividing a pool engine's cores, memory and GPUs among its runs."""

lazy from collections.abc import Sequence

import msgspec

from hpcnb.engine.grant import NO_GRANT, ResourceGrant
lazy from hpcnb.engine.gpu_devices import GpuDevices
lazy from hpcnb.engine.shared_cores import SharedCores

UNITS_PER_GPU = 1_000_000
# A struct evaluates its annotations, which would import these modules. An alias is lazy.
type _OptionalDevices = GpuDevices | None
type _OptionalHost = SharedCores | None


class ResourceRequest(msgspec.Struct, frozen=True, gc=False):
    """What one run takes, which is at most what the engine has. Equal runs share an instance."""

    core_count: int
    core_limit: int  # for all runs together
    megabytes: int = 0
    megabyte_limit: int = 0
    gpu_count: int = 0
    gpu_units: int = 0  # of each of those devices
    devices: _OptionalDevices = None
    grant: ResourceGrant = NO_GRANT  # the part that does not depend on which resources it gets
    host: _OptionalHost = None  # where it competes with the runs of other engines


class GpuShare(msgspec.Struct, frozen=True, gc=False):
    device_index: int
    device_id: str
    lock_offset: int | None


class Reservation(msgspec.Struct, frozen=True, gc=False):
    request: ResourceRequest
    grant: ResourceGrant
    gpu_shares: Sequence[GpuShare]


class ResourceAllocator:
    """Runs are bound to `cpu_ids`, if there are any. It is not thread-safe."""

    def __init__(self, cpu_ids: Sequence[int] = ()) -> None:
        self._free_cpu_ids = sorted(cpu_ids)
        self._used_core_count = self._used_megabytes = 0
        self._used_units_by_gpu: dict[str, int] = {}

    def has_capacity(self, request: ResourceRequest) -> bool:
        """Return whether enough of this engine's cores and memory are free."""
        return (
            self._used_core_count + request.core_count <= request.core_limit
            and self._used_megabytes + request.megabytes <= request.megabyte_limit
        )

    def acquire_gpus(self, request: ResourceRequest) -> Sequence[GpuShare]:
        """Return `request.gpu_count` shares, or none if too few devices have free units."""
        assert request.devices is not None
        used_units, shares = self._used_units_by_gpu, []
        # The fullest device comes first, which keeps the others free for whole requests.
        devices = sorted(enumerate(request.devices.ids), key=lambda x: -used_units.get(x[1], 0))
        for index, device_id in devices:
            if (units := used_units.get(device_id, 0) + request.gpu_units) > UNITS_PER_GPU:
                continue
            offset = None
            if request.host and not request.host.is_nested:
                offset = request.host.lock_gpu_units(device_id, request.gpu_units, UNITS_PER_GPU)
                if offset is None:
                    continue
            used_units[device_id] = units
            shares.append(GpuShare(index, device_id, offset))
            if len(shares) == request.gpu_count:
                return shares
        self.release_gpus(request, shares)
        return ()

    def release_gpus(self, request: ResourceRequest, shares: Sequence[GpuShare]) -> None:
        for share in shares:
            self._used_units_by_gpu[share.device_id] -= request.gpu_units
            if request.host and share.lock_offset is not None:
                request.host.unlock_gpu_units(share.lock_offset)

    def reserve_resources(
        self, request: ResourceRequest, gpu_shares: Sequence[GpuShare]
    ) -> Reservation | None:
        """After `has_capacity`. If other engines hold the cores, release the GPUs instead."""
        if request.host and not request.host.acquire_cores(request.core_count):
            self.release_gpus(request, gpu_shares)
            return None
        self._used_core_count += request.core_count
        self._used_megabytes += request.megabytes
        grant = request.grant
        if gpu_shares and request.devices:
            indexes = sorted(share.device_index for share in gpu_shares)
            grant = ResourceGrant(grant.variables | request.devices.build_variables(indexes))
        if self._free_cpu_ids:
            grant = ResourceGrant(grant.variables, (*self._free_cpu_ids[: request.core_count],))
            del self._free_cpu_ids[: request.core_count]
        return Reservation(request, grant, gpu_shares)

    def release_resources(self, reservation: Reservation) -> None:
        request = reservation.request
        self._used_core_count -= request.core_count
        self._used_megabytes -= request.megabytes
        if request.host:
            request.host.release_cores(request.core_count)
        if reservation.gpu_shares:
            self.release_gpus(request, reservation.gpu_shares)
        if reservation.grant.cpu_ids:
            self._free_cpu_ids += reservation.grant.cpu_ids
            self._free_cpu_ids.sort()
