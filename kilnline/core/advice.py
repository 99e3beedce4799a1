"""Words a fix for the place where its reader started the run: a shell, or Prefect's form."""

from kilnline.core.errors import Wording

_reader_has_form = False


def address_the_form() -> None:
    """Have this process name the fields of the flows' form from now on, instead of flags."""
    global _reader_has_form
    _reader_has_form = True


def flag_or_field(*, flag: Wording, field: Wording) -> Wording:
    """Return whichever wording of a fix its reader can follow."""
    return field if _reader_has_form else flag
