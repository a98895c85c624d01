"""Reads from the machine code how many loads a thread has in flight. It needs no GPU.

A warp stalls at the first instruction that reads a load's result. So the loads that it has issued
by then are all that keep the memory busy.
"""

import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

_INSTRUCTION = re.compile(r"/\*[0-9a-f]{4,}\*/\s+(?:@!?U?P\w+\s+)?([A-Z][\w.]*)([^;]*);")


def disassembler() -> str:
    packaged = (f for path in sys.path for f in Path(path).glob("nvidia/*/bin/nvdisasm"))
    found = next(packaged, None) or shutil.which("nvdisasm")
    if not found:
        raise RuntimeError("`nvdisasm` is missing. Run `pip install nvidia-cuda-nvdisasm`.")
    return str(found)


def loads_in_flight(image: bytes) -> dict[str, tuple[int, int]]:
    """For each kernel, the most packs and the most masks that it loads before it reads any load."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        Path(file.name).write_bytes(image)
        command = [disassembler(), "--print-code", file.name]
        text = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    _, *parts = re.split(r"^\.text\.(\w+):", text, flags=re.M)
    return {name: _most(code) for name, code in zip(parts[::2], parts[1::2], strict=True)}


def _most(code: str) -> tuple[int, int]:
    """The code is read straight through. Loads in different branches fill the same registers."""
    packs, masks, pending, most = set[int](), set[int](), set[int](), (0, 0)
    for operation, operands in _INSTRUCTION.findall(code):
        registers = list(map(int, re.findall(r"\bR(\d+)", operands)))
        if pending & set(registers[1:]):
            packs, masks, pending = set(), set(), set()
        if operation.startswith("LDG"):
            words = 4 if ".128" in operation else 2 if ".64" in operation else 1
            pending.update(range(registers[0], registers[0] + words))
            if words == 4 or packs:
                (packs if words == 4 else masks).add(registers[0])
            most = max(most[0], len(packs)), max(most[1], len(masks))
    return most


def lines(image: bytes) -> Iterator[str]:
    yield "| Loads in flight | Packs of 128 bits | Masks |"
    yield "| --- " * 3 + "|"
    for name, (packs, masks) in sorted(loads_in_flight(image).items()):
        if name.endswith(("_kVectorNHWC", "_kVectorNCHW")):
            yield f"| {name} | {packs} | {masks} |"
