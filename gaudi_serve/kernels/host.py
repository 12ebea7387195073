"""The memory of the devices that compute on the host."""

import psutil


def spare_host_bytes(num_ranks: int) -> int:
    # The other half is left to scratch and to the rest of the machine.
    return psutil.virtual_memory().available // 2 // num_ranks
