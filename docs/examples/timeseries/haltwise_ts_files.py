"""Reads the .ts files of the UEA and UCR archives."""

import numpy as np

import haltwise


class TsFiles(haltwise.Reader):
    """A .ts file: a series on each line, with a colon after each channel, and then its class."""

    target_kind = "label"

    def recognises(self, path, request):
        return path.is_file() and path.suffix.lower() == ".ts"

    def read(self, path, request):
        examples = []
        for number, line in enumerate(map(str.strip, haltwise.read_text(path).split("\n")), start=1):
            if line and line[0] not in "#%@":
                with haltwise.checking(where := f"{path}:{number}"):
                    examples.append(haltwise.Example(*_parse(line), where))
        return examples


def _parse(line):
    *channels, label = line.split(":")
    try:
        series = np.stack([np.array(channel.split(","), np.float32) for channel in channels], axis=1)
    except ValueError as error:
        raise haltwise.HaltwiseError("a line must hold channels of numbers, all of one length, and a class.") from error
    if not np.isfinite(series).all() or not label.strip():
        raise haltwise.HaltwiseError("a value or the class is missing. Fill it in, or remove the line.")
    return series, label.strip()


@haltwise.hookimpl
def register_readers(register):
    register("ts", TsFiles)
