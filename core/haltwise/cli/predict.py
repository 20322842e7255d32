"""Answer for each input, with the steps that each of its segments took."""

import json
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Iterable, Iterator
from pathlib import Path

import haltwise
from haltwise.cli.common import add_model, load_model, passed
from haltwise.outputs import check_writable
from haltwise_runtime.errors import HaltwiseError, describe, suggest
from haltwise_runtime.terminal import (
    add_depth,
    add_speech,
    answer_line,
    asked_of,
    check_all_answered,
    one_line,
    typed_inputs,
    typed_pairs,
)


def add_arguments(parser: ArgumentParser) -> None:
    add_model(parser)
    parser.add_argument("inputs", nargs="*", default=[], metavar="INPUT", help="text for a text model; else a path")
    parser.add_argument("--from", dest="table", metavar="FILE", help="read the inputs from a table or a data set")
    parser.add_argument("--format", metavar="NAME", help="srt, vtt or txt for speech, coco for boxes, png for masks")
    add_speech(parser)
    parser.add_argument("--draw", metavar="DIR", help="also save a picture of each input with its answer")
    parser.add_argument("--explain", metavar="FILE.html", help="also write a page that shows the depth over each input")
    parser.add_argument("--skip-errors", action="store_true", help="give a bad input a line of its own, and go on")
    add_depth(parser)


def run(arguments: Namespace) -> None:
    if bool(arguments.inputs) == bool(arguments.table):
        raise HaltwiseError("give either inputs or --from FILE.")
    from haltwise.inference.predictor import answers, row_examples
    from haltwise_runtime.answerfiles import AnswerFiles, formats_of
    from haltwise_runtime.examples import located
    from haltwise_runtime.predicting import input_examples

    model = load_model(arguments)
    loaded, task = model._loaded, model._loaded.task
    asked, has_files = loaded.asking(**asked_of(arguments)), arguments.format and formats_of(loaded)
    files = AnswerFiles(loaded, arguments) if has_files else None
    as_one_file = None if files else arguments.format
    if as_one_file and arguments.out:
        raise HaltwiseError("--out is for speech and masks. Other formats are printed, so write `> FILE`.")
    if as_one_file and as_one_file not in task.formats:
        offered = suggest(arguments.format, task.formats, listed_as="Its formats")
        raise HaltwiseError(f"this model cannot write {arguments.format!r}. {offered}")
    examples: Iterable[haltwise.Example]
    if arguments.table:
        examples = row_examples(model, arguments.table)
    elif loaded.modality.needs_pairs:
        examples = input_examples(loaded, typed_pairs(arguments.inputs, loaded))
    else:
        examples = input_examples(model._loaded, _expanded(arguments.inputs, loaded.modality))
    if arguments.draw or arguments.explain:
        from haltwise.report.pictures import check_explainable, draw_answer, explain
    if arguments.draw:
        check_writable(Path(arguments.draw), Path(arguments.draw), "--draw")
    if arguments.explain:
        check_explainable(Path(arguments.explain), len(examples := list(examples)))

    options = passed(arguments, "batch_size", "threshold", "steps", "skip_errors")
    answered = answers(asked, examples, **options, watch=files.watch if files else None)
    held, errors, number = [], [], 0
    for number, (example, prediction, outcome) in enumerate(answered, start=1):
        answer = vars(prediction)
        try:
            with located(example.where):
                if outcome and as_one_file:  # Alone, so that one input cannot cost the whole file.
                    task.write(arguments.format, [example], [answer])
                if outcome and arguments.draw:
                    path = draw_answer(loaded, example, answer, Path(arguments.draw), number)
                    print(f"drew {one_line(str(path))}", file=sys.stderr)
        except Exception as error:
            if not arguments.skip_errors:
                raise
            answer, outcome = {"input": answer["input"], "error": describe(error)}, None
        if files:
            files.add(answer)
        if outcome is None:
            errors.append(answer["error"])
        elif as_one_file or arguments.explain:
            held.append((example, answer, outcome))
        if outcome is None or not arguments.format:
            summary = outcome and task.summarise(answer)
            line = json.dumps(answer) if arguments.json else answer_line(answer, summary, outcome)
            print(line, file=sys.stderr if arguments.format else sys.stdout, flush=True)
    if as_one_file:
        print(task.write(arguments.format, [each[0] for each in held], [each[1] for each in held]))
    if arguments.explain and held:
        cap = arguments.steps or max(model.max_steps, loaded.policy_for(arguments.threshold, None).most_steps)
        explain(loaded, [(example, outcome) for example, _, outcome in held], cap, Path(arguments.explain))
        print(f"explained in {one_line(arguments.explain)}", file=sys.stderr)
    check_all_answered(errors, number)


def _expanded(inputs: list[str], modality: "haltwise.Modality") -> Iterator[object]:
    """A folder stands for the inputs in it."""
    from haltwise.data.formats.archives import ARCHIVE_SUFFIXES
    from haltwise.interfaces.fusion import Fused

    for each in inputs:
        is_archive = Path(each).suffix.lower() in ARCHIVE_SUFFIXES
        if isinstance(modality, Fused):
            try:
                yield json.loads(each)
            except ValueError as error:
                parts = " and ".join(modality.parts)
                raise HaltwiseError(f"an input here is a JSON object of {parts}. Or use --from FILE.jsonl.") from error
        elif is_archive and not (modality.is_inline or Path(each).is_dir() or each.lower().endswith(modality.suffixes)):
            raise HaltwiseError(f"{each}: this is an archive. For the inputs in it, use --from.")
        else:
            yield from typed_inputs(each, modality)
