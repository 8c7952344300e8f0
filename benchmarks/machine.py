"""Naming the hardware beside a figure."""

import platform
import re
from pathlib import Path


def cpu_name() -> str:
    info = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.*)", info.read_text()) if info.is_file() else None
    return named[1] if named else platform.processor() or platform.machine()
