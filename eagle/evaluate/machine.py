"""What a figure was measured on."""

import contextlib
import platform
from importlib import metadata
from pathlib import Path

import torch


def versions() -> dict[str, str]:
    found = {"python": platform.python_version()}
    for package in ("eagle-heads", "torch", "transformers", "accelerate", "deepspeed"):
        with contextlib.suppress(metadata.PackageNotFoundError):
            found[package] = metadata.version(package)
    return found


def hardware(device: torch.device) -> str:
    if device.type != "cpu":
        name = getattr(torch.get_device_module(device), "get_device_name", None)
        return name(device) if name else device.type
    info = Path("/proc/cpuinfo")
    names = (
        [line.partition(":")[2].strip() for line in info.read_text().splitlines() if line.startswith("model name")]
        if info.exists()
        else []
    )
    name = names[0] if names else platform.processor() or platform.machine()
    return f"{name}, {torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads"
