"""Runs an answer from standard input and then its tests, and leaves proof that those ended, or why not."""

import json
import os
import sys
import types

import extract


def main() -> None:
    proof, tests, answer = json.load(sys.stdin)
    verdict = os.open("verdict", os.O_WRONLY | os.O_CREAT)
    write, leave = os.write, os._exit
    # Under another name than __main__, so that nothing under `if __name__ == "__main__"` runs.
    module = sys.modules["answer"] = types.ModuleType("answer")
    try:
        solution = extract.solution(tests["stub"], answer, tests["entry_point"])
        for piece in (tests["stub"], solution, tests["test"], f"check({tests['entry_point']})"):
            exec(piece, module.__dict__)
    except BaseException as error:
        write(verdict, f"{type(error).__name__}: {error}".removesuffix(": ").encode(errors="replace"))
    else:
        write(verdict, proof.encode())
    # Threads that the answer started are not waited for.
    leave(0)


main()
