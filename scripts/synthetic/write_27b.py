"""Write targets and drafts with the shapes of Qwen3.5, 3.6 and 3.8-27B and random weights. Needs numpy only.

The files cost what the real ones cost to run, so they serve for step times and memory.
They say nothing about acceptance or output quality.

  q4_k_m          16.7 GB  a target
  ud-q4_k_m       16.5 GB  a target with an MTP block, and the type mix of Qwen3.8-27B-UD-Q4_K_M
  ud-q2_k_xl       9.8 GB  the same for UD-Q2_K_XL
  dflash-q8_0      1.8 GB  a DFlash draft
  dflash2-q4_k_m   1.1 GB  a DFlash2 draft
  mtp-q4_0         1.7 GB  an MTP head in a side file
"""

import argparse
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from scripts.synthetic import shapes
from scripts.synthetic.mixes import UD_Q2_K_XL, UD_Q4_K_M, mixed_target
from scripts.synthetic.writer import write

SIZE_TOLERANCE = 0.03
# What makes each file for a target of some depth, and the bytes of the published file that it stands for.
FILES: dict[str, tuple[Callable[[int], shapes.Model], int | None]] = {
    "q4_k_m": (shapes.q4_k_m_target, 16_817_244_384),
    "ud-q4_k_m": (partial(mixed_target, UD_Q4_K_M), UD_Q4_K_M.file_bytes),
    "ud-q2_k_xl": (partial(mixed_target, UD_Q2_K_XL), UD_Q2_K_XL.file_bytes),
    "dflash-q8_0": (shapes.dflash, 1_849_481_312),
    "dflash2-q4_k_m": (shapes.dflash2, 1_143_006_816),
    "mtp-q4_0": (shapes.mtp_side_file, None),
}


def make(name: str, folder: Path, layers: int, sparse: bool) -> str:
    describe, real_size = FILES[name]
    path, model = folder / f"synthetic-27b-{name}.gguf", describe(layers)
    write(path, model, sparse)
    size = path.stat().st_size
    report = f"{path.name}: {len(model.tensors)} tensors, {size:,} bytes"
    if real_size and layers == shapes.LAYERS:
        report += f", {size / real_size - 1:+.2%} from the published file"
        if abs(size / real_size - 1) > SIZE_TOLERANCE:
            sys.exit(f"{report}, which is more than {SIZE_TOLERANCE:.0%}")
    return report


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("layers", type=int, nargs="?", default=shapes.LAYERS, help="the target's depth")
    parser.add_argument(
        "--files",
        nargs="+",
        choices=[*FILES, "all"],
        default=["q4_k_m", "dflash-q8_0"],
        metavar="NAME",
        help="names from above, or all (default: q4_k_m dflash-q8_0)",
    )
    parser.add_argument("--sparse", action="store_true", help="leave the matrices as holes: enough for --dry-run")
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    names = [name for name in FILES if name in arguments.files or "all" in arguments.files]
    make_one = partial(make, folder=arguments.folder, layers=arguments.layers, sparse=arguments.sparse)
    with ThreadPoolExecutor() as threads:
        for report in threads.map(make_one, names):
            print(report)


if __name__ == "__main__":
    main()
