"""Write a mixture-of-experts target and its DFlash draft, with real shapes and random weights. Needs numpy only.

  35b-a3b     22 GB  Qwen3.6-35B-A3B-UD-Q4_K_M
  122b-a10b   77 GB  Qwen3.5-122B-A10B-Q4_K_M

The routing is about as uneven as the real model's, but only while the tokens are varied, so sample at temperature 1.
Unlike the real model, this one has the same favourite experts on every topic.
"""

import argparse
from pathlib import Path

from scripts.synthetic import experts
from scripts.synthetic.writer import write


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("layers", type=int, nargs="?", help="the target's depth")
    parser.add_argument("--size", choices=experts.SIZES, default="35b-a3b")
    parser.add_argument("--sparse", action="store_true", help="leave the matrices as holes: enough for --dry-run")
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    size = experts.SIZES[arguments.size]
    size = size._replace(layers=arguments.layers or size.layers)
    for name, model in (("q4_k_m", experts.target(size)), ("dflash-q8_0", experts.dflash(size))):
        path = arguments.folder / f"synthetic-{arguments.size}-{name}.gguf"
        write(path, model, arguments.sparse)
        print(f"{path.name}: {len(model.tensors)} tensors, {path.stat().st_size:,} bytes")


if __name__ == "__main__":
    main()
