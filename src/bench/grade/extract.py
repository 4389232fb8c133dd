"""Finds a function in a model's answer with Python's own parser, and drops prose and demonstrations."""

from __future__ import annotations

import ast
import dis
import re
import types
import warnings
from collections.abc import Iterator

# A fence opens or closes a line. Elsewhere, three backticks may be part of a string.
FENCE = re.compile(r"^[ \t]*```+(?:[\w+-]*[ \t]*$)?|```+[\w+-]*[ \t]*$", re.MULTILINE)
CONTINUATION = re.compile(r"\s*($|#|(else|elif|except|finally)\b)")
UNFINISHED = re.compile("never closed|triple-quoted|EOF")
# How many lines of a bracket or a string may stand at the margin of the statement that they belong to.
MAX_OUTDENTED_LINES = 60
FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)


def indentation(line: str) -> int:
    return len(line) - len(line.lstrip())


def statement_at(lines: list[str], start: int) -> tuple[list[ast.stmt], int]:
    """What parses from a line on, up to the next one at its margin, and the line at which to go on."""
    margin = indentation(lines[start])
    later = range(start + 1, len(lines))
    ends = (end for end in later if indentation(lines[end]) <= margin and not CONTINUATION.match(lines[end]))
    first_end = end = next(ends, len(lines))
    for _ in range(MAX_OUTDENTED_LINES):
        source = "".join(line[min(margin, indentation(line)) :] + "\n" for line in lines[start:end])
        try:
            return ast.parse(source).body, end
        except (SyntaxError, ValueError) as error:
            if end == len(lines) or not (UNFINISHED.search(str(error)) or source.startswith("@")):
                break
        end = next(ends, len(lines))
    # The lines of a broken definition mean nothing alone, but those below a line of prose may be code.
    return [], first_end if re.match(r"\s*(def|class) \w+\s*[(:]", lines[start]) else start + 1


def statements(text: str) -> list[ast.stmt]:
    lines, start, found = text.split("\n"), 0, []
    while start < len(lines):
        if lines[start].lstrip()[:1] in ("", "#"):
            start += 1
            continue
        parsed, start = statement_at(lines, start)
        found += parsed
    return found


def returns(node: ast.AST) -> bool:
    """Whether it returns from a function that it does not define itself."""
    return (
        isinstance(node, ast.Return)
        or not isinstance(node, FUNCTIONS)
        and any(map(returns, ast.iter_child_nodes(node)))
    )


def is_only_signature(node: ast.stmt) -> bool:
    def is_idle(inner: ast.stmt) -> bool:
        return isinstance(inner, ast.Pass) or isinstance(inner, ast.Expr) and isinstance(inner.value, ast.Constant)

    return isinstance(node, FUNCTIONS) and all(map(is_idle, node.body))


def instructions(code: types.CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from instructions(constant)


class Statement:
    """A statement of the module, with the global names that it reads, and those that it binds or changes."""

    def __init__(self, node: ast.stmt) -> None:
        self.node = node
        code = compile(ast.Module([node], []), "answer", "exec", dont_inherit=True)
        self.reads = {step.argval for step in instructions(code) if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")}
        self.binds = {
            step.argval for step in dis.get_instructions(code) if step.opname in ("STORE_GLOBAL", "STORE_NAME")
        }
        self.is_definition = isinstance(node, (*FUNCTIONS, ast.ClassDef))
        # `table[0] = 1` and `table.append(1)` change `table` without binding it.
        parts = () if self.is_definition else ast.walk(node)
        owners = (part.value for part in parts if isinstance(part, (ast.Attribute, ast.Subscript)))
        self.touches = {owner.id for owner in owners if isinstance(owner, ast.Name)}

    def is_setting(self) -> bool:
        """Whether it bears on the function although no name shows that."""
        if isinstance(self.node, ast.ImportFrom):
            return self.node.module == "__future__" or self.node.names[0].name == "*"
        return not self.is_definition and "setrecursionlimit" in ast.dump(self.node)


def all_statements(stub: str, answer: str, function: str) -> Iterator[Statement]:
    for index, part in enumerate(FENCE.split(answer.replace("\r\n", "\n"))):
        nodes = statements(part)
        defines = any(isinstance(node, FUNCTIONS) and node.name == function for node in nodes)
        if part.lstrip("\n")[:1].isspace() and (any(map(returns, nodes)) or index == 0 and not defines):
            # The answer goes on from the stub, with the function's body alone.
            nodes = statements(f"{stub}\n{part}")
        for node in nodes:
            try:
                if not is_only_signature(node):
                    yield Statement(node)
            except SyntaxError:
                continue


def solution(stub: str, answer: str, function: str) -> types.CodeType:
    """The last whole definition of the function, and the statements that it depends on, in their order."""
    warnings.simplefilter("ignore")
    found = list(all_statements(stub, answer, function))
    latest = {name: statement for statement in found if statement.is_definition for name in statement.binds}
    usable = [
        statement
        for statement in found
        # A statement that calls the function without binding it anew is a demonstration.
        if (
            statement in latest.values()
            if statement.is_definition
            else function not in statement.reads - statement.binds
        )
    ]
    imports = (statement.binds for statement in found if isinstance(statement.node, ast.Import))
    modules: set[str] = set().union(*imports)
    kept: list[Statement] = []
    while True:
        needed = {function}.union(*(statement.reads for statement in kept))
        wanted = [one for one in usable if (one.binds | one.touches - modules) & needed or one.is_setting()]
        if wanted == kept:
            break
        kept = wanted
    nodes = sorted((statement.node for statement in kept), key=lambda node: getattr(node, "module", "") != "__future__")
    return compile(ast.Module(nodes, []), "answer", "exec", dont_inherit=True)
