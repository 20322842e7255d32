"""Writes annotation files, and calls a detection reader on them."""

import haltwise
from haltwise.data.problems import gathering

REQUEST = haltwise.ReadRequest(
    target_kind="boxes",
    suffixes=frozenset({".jpg", ".png", ".txt", ".wav"}),
    is_inline=None,
    input_columns=(),
    target_columns=(),
    excerpt_columns=(),
)


def write(top, files):
    for name, content in files.items():
        (top / name).parent.mkdir(parents=True, exist_ok=True)
        (top / name).write_bytes(content.encode() if isinstance(content, str) else content)


def read_with(reader, path, request=REQUEST):
    """The examples, then the errors and the notices as text."""
    assert reader.recognises(path, request)
    examples, problems = [], {}
    with gathering(problems):
        examples += reader.read(path, request)
    return examples, *([str(each) for each in problems if each.is_error is kind] for kind in (True, False))


def only_problem(problems, count):
    """Asserts that there is no error, and gives the one notice, which counts the files that are not used."""
    errors, (notice,) = problems
    assert (errors, f": {count} file(s) are not used" in notice) == ([], True)
    return notice


def splits(examples, top):
    found = {example.source.relative_to(top).as_posix(): example.split for example in examples}
    assert len(found) == len(examples)
    return found
