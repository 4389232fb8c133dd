"""Prints the interpreter's path, and then each file and folder that it needs to read, with a NUL between them."""

import os
import site
import sys
import sysconfig
from pathlib import Path


def needed() -> list[str]:
    # A prefix as a whole is never listed, since it may be the home folder. Nor is sys.path, which holds any project
    # that was installed as editable.
    paths = [sysconfig.get_path("stdlib"), sysconfig.get_path("platstdlib"), *site.getsitepackages()]
    paths += [entry for entry in sys.path if entry.endswith(("lib-dynload", ".zip"))]
    paths += [f"{sys.prefix}/pyvenv.cfg", getattr(sys.modules.get("sitecustomize"), "__file__", "")]
    for folder in [f"{sys.base_prefix}/lib", *os.environ.get("LD_LIBRARY_PATH", "").split(":")]:
        for pattern in ("*.so", "*.so.*"):
            paths += map(str, filter(os.path.isfile, Path(folder).glob(pattern)))
    maps = Path("/proc/self/maps")
    if maps.exists():
        paths += [line[line.index("/") :] for line in os.fsdecode(maps.read_bytes()).split("\n") if "/" in line]
    return sorted({path for path in paths if path and Path(path).is_absolute()})


sys.stdout.buffer.write(b"\0".join(map(os.fsencode, [sys.executable, *needed()])))
