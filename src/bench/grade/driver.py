"""Runs the pieces of a program from standard input, and leaves proof if the last one came to its end."""

import json
import os
import sys
import types


def main() -> None:
    proof, pieces = json.load(sys.stdin)
    verdict = os.open("verdict", os.O_WRONLY | os.O_CREAT)
    write, leave = os.write, os._exit
    # Under another name than __main__, so that an answer's own demonstration does not run.
    module = sys.modules["answer"] = types.ModuleType("answer")
    for piece in pieces:
        exec(piece, module.__dict__)
    write(verdict, proof.encode())
    # Threads that the answer started are not waited for.
    leave(0)


main()
