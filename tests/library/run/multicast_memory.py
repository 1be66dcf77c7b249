"""One address for a copy on each of two GPUs, made through the driver: JAX's arrays have none."""

import contextlib

import jax
import numpy as np

DEVICES = 2
NEEDS = f"{DEVICES} GPUs that can share a multicast mapping (Hopper or later, on an NVSwitch)"


def call(function, *args):
    status, *values = function(*args)
    assert status == 0, f"{function.__name__} failed with {status!r}"
    return values[0] if values else None


def is_supported():
    devices = jax.local_devices()
    if devices[0].platform != "gpu" or len(devices) < DEVICES:
        return False
    from cuda.bindings import driver

    attribute = driver.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_MULTICAST_SUPPORTED
    return all(call(driver.cuDeviceGetAttribute, attribute, i) for i in range(DEVICES))


@contextlib.contextmanager
def mapped(copies):
    """Puts `copies[i]` on GPU i.

    Yields GPU 0's multicast address, the address of its own copy, and a function to read them all.
    """
    from cuda.bindings import driver as cu

    on_device = cu.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
    shareable = cu.CUmemAllocationHandleType.CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR
    with contextlib.ExitStack() as stack:
        context = call(cu.cuDevicePrimaryCtxRetain, 0)
        stack.callback(cu.cuDevicePrimaryCtxRelease, 0)
        call(cu.cuCtxPushCurrent, context)
        stack.callback(cu.cuCtxPopCurrent)

        group = cu.CUmulticastObjectProp()
        group.numDevices, group.size, group.handleTypes = DEVICES, copies[0].nbytes, shareable
        minimum = cu.CUmulticastGranularity_flags.CU_MULTICAST_GRANULARITY_MINIMUM
        group.size = size = call(cu.cuMulticastGetGranularity, group, minimum)
        assert copies[0].nbytes <= size

        def address_of(handle):
            address = call(cu.cuMemAddressReserve, size, size, 0, 0)
            stack.callback(cu.cuMemAddressFree, address, size)
            call(cu.cuMemMap, address, size, 0, handle, 0)
            stack.callback(cu.cuMemUnmap, address, size)
            access = cu.CUmemAccessDesc()
            access.location.type, access.location.id = on_device, 0
            access.flags = cu.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
            call(cu.cuMemSetAccess, address, size, [access], 1)
            return address

        multicast = call(cu.cuMulticastCreate, group)
        stack.callback(cu.cuMemRelease, multicast)
        for device in range(DEVICES):
            call(cu.cuMulticastAddDevice, multicast, device)

        addresses = []
        for device, copy in enumerate(copies):
            allocation = cu.CUmemAllocationProp()
            allocation.type = cu.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
            allocation.location.type, allocation.location.id = on_device, device
            allocation.requestedHandleTypes = shareable
            memory = call(cu.cuMemCreate, size, allocation, 0)
            stack.callback(cu.cuMemRelease, memory)
            call(cu.cuMulticastBindMem, multicast, 0, memory, 0, size, 0)
            stack.callback(cu.cuMulticastUnbind, multicast, device, 0, size)
            addresses.append(address_of(memory))
            call(cu.cuMemcpyHtoD, addresses[-1], copy.ctypes.data, copy.nbytes)
        call(cu.cuCtxSynchronize)

        def read():
            result = np.empty_like(copies)
            for copy, address in zip(result, addresses, strict=True):
                call(cu.cuMemcpyDtoH, copy.ctypes.data, address, copy.nbytes)
            return result

        yield int(address_of(multicast)), int(addresses[0]), read
