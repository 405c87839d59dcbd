"""Names the kind of hardware, for an engine that may pack its blocks by that and cannot be probed."""

import platform

import torch


def kind(device: torch.device) -> str:
    if device.type != "cpu":
        return str(torch.get_device_module(device).get_device_name(device))
    has_tiles = torch.cpu._is_amx_tile_supported()
    return f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}{' AMX' if has_tiles else ''}"
