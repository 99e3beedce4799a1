"""Removes from a syntax tree the text that only people read, so that rewording reruns no stage.

In kilnline's own modules, though not in a user's plug-in, a fingerprint leaves out:

- the help of a `setting`, and all that a `KilnlineError`, `SettingError` or `Corrupt` says;
- text in any other raised error, and in what `print`, `say` or `warn` shows;
- text that is marked, as in `Wording("Run again.")` or `def advice() -> Wording`;
- text in a local variable or a private constant that only feeds the above.

So never store such text in an output, show it to a model, or branch on what it says. The code
around it still counts: defaults, conditions, and the calls inside a printed f-string.
"""

import ast
from collections import defaultdict
from collections.abc import Iterable, Iterator

_MARK = "Wording"
_ONLY_WORDS = ("KilnlineError", "SettingError", "Corrupt")  # they carry nothing but a message


def remove_wording(module: ast.Module) -> None:
    """Edit the tree in place. It is then only good for hashing."""
    remover = _Remover()
    every_node: list[ast.AST] = []
    for scope in _scopes(module.body):
        nodes = list(ast.walk(scope))
        every_node += nodes
        for node in nodes:
            remover.clear_message(node)
        if isinstance(scope, ast.FunctionDef | ast.AsyncFunctionDef):
            remover.clear_variables(nodes, read_in=nodes)
    # Another module may use a public constant for more than a message.
    private = [statement for statement in module.body if _assigned_name(statement).startswith("_")]
    remover.clear_variables(private, read_in=every_node)


class _Remover:
    def __init__(self) -> None:
        self._in_messages: set[ast.AST] = set()  # the uses of variables that only feed a message

    def clear_message(self, node: ast.AST) -> None:
        """Clear the node's text if the node raises, shows or marks a message."""
        match node:
            case ast.Raise(exc=ast.Call() as error):
                self._clear_arguments(error, keep_calls=False)
            case ast.FunctionDef(returns=annotation) if _is_marked(annotation):
                for result in _results(node):
                    if result.value:
                        result.value = self._cleared(result.value, keep_calls=False)
            case ast.Call(func=ast.Name(id=name) | ast.Attribute(attr=name)):
                self._clear_call(node, name)

    def clear_variables(self, statements: Iterable[ast.AST], read_in: list[ast.AST]) -> None:
        """Clear the text that is assigned to variables which only messages read."""
        assignments = [
            node
            for node in statements
            if isinstance(node, ast.Assign | ast.AnnAssign | ast.AugAssign)
        ]
        if not assignments or not self._in_messages:
            return
        uses: dict[str, set[ast.AST]] = defaultdict(set)
        for node in read_in:
            if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load):
                uses[node.id].add(node)
            elif isinstance(node, ast.Global):  # other functions may read it
                for name in node.names:
                    uses[name].add(node)
        # From the last to the first, since one such variable may feed a later one.
        for assignment in sorted(assignments, key=lambda node: -node.lineno):
            reads = uses[_assigned_name(assignment)]
            if assignment.value and reads and reads <= self._in_messages:
                assignment.value = self._cleared(assignment.value, keep_calls=True)

    def _clear_call(self, call: ast.Call, name: str) -> None:
        if name in _ONLY_WORDS:
            self._note_uses(call)
            call.args = []
        elif name == "setting":
            for help_text in call.args[1:2]:
                self._note_uses(help_text)
            del call.args[1:2]
        elif name == _MARK:
            self._clear_arguments(call, keep_calls=False)
        elif name in ("say", "warn") or (name == "print" and _prints_to_screen(call)):
            self._clear_arguments(call, keep_calls=True)

    def _clear_arguments(self, call: ast.Call, *, keep_calls: bool) -> None:
        call.args = [self._cleared(argument, keep_calls) for argument in call.args]
        for keyword in call.keywords:
            keyword.value = self._cleared(keyword.value, keep_calls)

    def _cleared(self, value: ast.expr, keep_calls: bool) -> ast.expr:
        """Return the expression with a tuple for each text. An empty text stays, as it is false.

        With `keep_calls`, the tuple holds the calls in an f-string, since those may do real work.
        """
        match value:
            case ast.Constant(value=str(text)) if text:
                return ast.Tuple([])
            case ast.JoinedStr():
                calls = list(_outermost_calls(value)) if keep_calls else []
                in_calls = {node for call in calls for node in ast.walk(call)}
                self._in_messages |= set(ast.walk(value)) - in_calls
                return ast.Tuple(calls)
            case ast.Name():
                self._in_messages.add(value)
            case ast.BinOp():
                value.left = self._cleared(value.left, keep_calls)
                value.right = self._cleared(value.right, keep_calls)
            case ast.IfExp():
                value.body = self._cleared(value.body, keep_calls)
                value.orelse = self._cleared(value.orelse, keep_calls)
            case ast.BoolOp() | ast.Dict():
                value.values = [self._cleared(part, keep_calls) for part in value.values]
            case ast.List() | ast.Tuple():
                value.elts = [self._cleared(part, keep_calls) for part in value.elts]
            case ast.ListComp() | ast.GeneratorExp():
                value.elt = self._cleared(value.elt, keep_calls)
            case ast.Starred() | ast.Subscript():
                value.value = self._cleared(value.value, keep_calls)
            case ast.Call(func=ast.Attribute(value=ast.Constant(), attr="join") as method):
                method.value = ast.Constant("")
                self._clear_arguments(value, keep_calls=keep_calls)
        return value

    def _note_uses(self, message: ast.expr) -> None:
        self._in_messages.update(ast.walk(message))


def _scopes(body: list[ast.stmt]) -> Iterator[ast.AST]:
    """Yield the outermost functions and methods, and every part of the module between them."""
    for statement in body:
        if isinstance(statement, ast.ClassDef):
            yield from (*statement.decorator_list, *statement.bases, *statement.keywords)
            yield from _scopes(statement.body)
        else:
            yield statement


def _assigned_name(node: ast.AST) -> str:
    """Return the one variable that a statement assigns to, or an empty text."""
    match node:
        case ast.Assign(targets=[ast.Name(id=name)]):
            return name
        case ast.AnnAssign(target=ast.Name(id=name)) | ast.AugAssign(target=ast.Name(id=name)):
            return name
    return ""


def _is_marked(annotation: ast.expr | None) -> bool:
    """Whether a return type is `Wording`, `Wording | None`, `list[Wording]` or the like."""
    match annotation:
        case ast.Name(id=name):
            return name == _MARK
        case ast.BinOp(left=inner, right=ast.Constant(value=None)) | ast.Subscript(slice=inner):
            return _is_marked(inner)
    return False


def _results(function: ast.AST) -> Iterator[ast.Return | ast.Yield]:
    """Yield the function's own `return` and `yield`, without those of functions inside it."""
    for node in ast.iter_child_nodes(function):
        if isinstance(node, ast.Return | ast.Yield):
            yield node
        elif not isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            yield from _results(node)


def _prints_to_screen(call: ast.Call) -> bool:
    files = [ast.unparse(keyword.value) for keyword in call.keywords if keyword.arg == "file"]
    return files in ([], ["sys.stderr"])


def _outermost_calls(node: ast.AST) -> Iterator[ast.expr]:
    """Yield the parts of an f-string that can have an effect."""
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.Call | ast.NamedExpr):
            yield child
        else:
            yield from _outermost_calls(child)
