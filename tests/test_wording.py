"""Rewording what only people read changes no hash, and nothing else is hidden by that."""

import ast

import pytest

from kilnline.core.code import loaded_modules, syntax_hash
from tests.project import ROOT

PROGRAM = """
_HINT = "Hint one."
_PROMPT = "Answer this."
PUBLIC = "Public text."
MARKED = Wording("Hint two.")

class Settings:
    rate: float = setting(0.5, "Help one.", above=0)
    codec: str = setting("motion", f"Help two {PUBLIC}.", plugin_or=("frames",))

def advice(size) -> Wording | None:
    def inner():
        return "Inner result."
    fix = "Hint three." if size > 3 else "Hint four."
    return f"Hint five {size}. " + fix if size > 5 else None

def stored() -> tuple[Wording, str]:
    return "Either.", "Stored half."

def stage(rows, stream, plugin):
    global shared
    shared = "Global text."
    reason = "Stored reason."
    problem = "Hint six."
    message = f"Hint seven {problem}"
    message += "Hint eight."
    summary = f"Hint nine {write(rows, 'first')}"
    print(summary, reason, shared, _PROMPT, PUBLIC, file=sys.stderr)
    print(f"Hint ten {write(rows, 'second')}")
    print("File content.", file=stream)
    warnings.warn("; ".join(f"Hint eleven {row}" for row in rows))
    if len(rows) < 10:
        raise KilnlineError(f"Hint twelve {len(rows):,}. {_HINT} {message}")
    if advice(rows):
        raise plugin.error(f"Hint thirteen {type(rows)}", status=7)
    rows.append(Corrupt("Hint fifteen.", "Hint sixteen."))
    retry(rows, Wording("Hint fourteen."), "Other argument.")
    return {"reason": reason, "prompt": _PROMPT}
"""


def hash_after(old, new):
    assert old in PROGRAM
    return syntax_hash(PROGRAM.replace(old, new).encode(), "", ours=True)


ORIGINAL = hash_after("", "")


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("Hint", "Reworded"),
        ("Help", "Reworded"),
        ("{len(rows):,}", "{rows[0]!r}"),
        ('f"Hint thirteen {type(rows)}"', '"No placeholder."'),
        ('"Hint six."', 'f"With a placeholder: {rows}"'),
    ],
)
def test_wording_does_not_count(old, new):
    assert hash_after(old, new) == ORIGINAL


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("0.5", "0.6"),
        ("above=0", "above=1"),
        ("< 10", "< 11"),
        ("size > 5", "size > 6"),
        ("else None", 'else "Now a reason to raise."'),
        ('"Hint four."', '""'),
        ("raise KilnlineError", "raise SettingError"),
        ("status=7", "status=8"),
        *(
            (text, "changed")
            for text in (
                *("motion", "frames", "Answer this.", "Public text.", "Inner result."),
                *("Stored half.", "Global text.", "Stored reason.", "first", "second"),
                *("File content.", "Other argument."),
            )
        ),
    ],
)
def test_what_can_alter_a_result_counts(old, new):
    assert hash_after(old, new) != ORIGINAL


def test_a_plugin_is_hashed_exactly(tmp_path, monkeypatch):
    """Its errors may be caught and used, and its author never agreed to our rule."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "kilnline").mkdir()
    (tmp_path / "kilnline/__init__.py").touch()
    hashes = {"kilnline.ideas": set(), "ideas": set()}
    for text in ("First.", "Second."):
        for name, found in hashes.items():
            (tmp_path / f"{name.replace('.', '/')}.py").write_text(f"raise ValueError({text!r})")
            found.add(loaded_modules(tmp_path, [name])[name].hash)
    assert [len(found) for found in hashes.values()] == [1, 2]


def sentences_in_messages(tree):
    """The sentences in settings' help and in raised errors, found without our rule's code."""
    for node in ast.walk(tree):
        match node:
            case ast.Raise(exc=ast.Call() as message):
                pass
            case ast.Call(func=ast.Name(id="setting"), args=[_, message, *_]):
                pass
            case _:
                continue
        for part in ast.walk(message):
            if isinstance(part, ast.Constant) and " " in str(part.value).strip():
                yield part


@pytest.mark.slow
def test_rewording_every_help_text_and_error_changes_no_hash():
    reworded = 0
    for file in (*ROOT.glob("kilnline/**/*.py"), *ROOT.glob("tasks/**/*.py")):
        source = file.read_bytes()
        tree = ast.parse(source)
        sentences = list(sentences_in_messages(tree))
        if not sentences:
            continue
        for sentence in sentences:
            sentence.value += " Reworded."
        reworded += len(sentences)
        before = syntax_hash(source, "", ours=True)
        assert syntax_hash(ast.unparse(tree).encode(), "", ours=True) == before, file
    assert reworded > 500
