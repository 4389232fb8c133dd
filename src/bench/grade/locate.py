"""Prints the interpreter's path, and then each file and folder that it needs to read, with a NUL between them."""

import glob
import os
import site
import sys
import sysconfig


def needed() -> list[str]:
    # A prefix as a whole is never listed, since it may be the home folder. Nor is sys.path, which holds any project
    # that was installed as editable.
    paths = [sysconfig.get_path("stdlib"), sysconfig.get_path("platstdlib"), *site.getsitepackages()]
    paths += [entry for entry in sys.path if entry.endswith(("lib-dynload", ".zip"))]
    paths += [os.path.join(sys.prefix, "pyvenv.cfg"), getattr(sys.modules.get("sitecustomize"), "__file__", "")]
    for folder in [os.path.join(sys.base_prefix, "lib"), *os.environ.get("LD_LIBRARY_PATH", "").split(":")]:
        for pattern in ("*.so", "*.so.*"):
            paths += filter(os.path.isfile, glob.glob(os.path.join(glob.escape(folder), pattern)))
    if os.path.exists("/proc/self/maps"):
        with open("/proc/self/maps", errors="surrogateescape") as maps:
            paths += [line[line.index("/") :].rstrip("\n") for line in maps if "/" in line]
    return sorted({path for path in paths if path and os.path.isabs(path)})


sys.stdout.buffer.write(b"\0".join(map(os.fsencode, [sys.executable, *needed()])))
