"""List the installed plugins, start a new one, or check one."""

import shlex
from argparse import ArgumentParser, Namespace
from itertools import groupby
from pathlib import Path

from haltwise.cli.common import print_json, print_table, tell
from haltwise.registry.hooks import HOOKS, spoken
from haltwise_runtime.errors import HaltwiseError
from haltwise_runtime.terminal import one_line


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("action", choices=["list", "new", "check"])
    parser.add_argument(
        "target",
        nargs="?",
        metavar="NAME",
        help="new: the folder to make; check: a folder, a .py file or an installed name",
    )
    parser.add_argument(
        "overrides", nargs="*", default=[], metavar="key=value", help="check: such as encoder.channels=3"
    )
    listing = parser.add_argument_group("for list")
    listing.add_argument("--kind", choices=list(HOOKS), help="only components of this kind")
    listing.add_argument("--options", action="store_true", help="also show each one's options; imports the plugins")
    listing.add_argument("--markdown", action="store_true", help="the same, as a reference page")
    checking = parser.add_argument_group("for check")
    checking.add_argument("--data", metavar="PATH", help="take inputs from this data, in place of toy ones")
    checking.add_argument(
        "--config", metavar="CONFIG", help="take options from this; default: the folder's config.yaml"
    )


def run(arguments: Namespace) -> None:
    action, has_target = arguments.action, arguments.target is not None
    if has_target == (action == "list") or (arguments.overrides and action != "check"):
        raise HaltwiseError("write `plugins list`, `plugins new NAME` or `plugins check TARGET [key=value ...]`.")
    {"list": _list, "new": _new, "check": _check}[action](arguments)


def _list(arguments: Namespace) -> None:
    from haltwise.registry.listing import as_markdown, list_plugins

    listing = list_plugins(arguments.plugin, with_options=arguments.options or arguments.markdown, kind=arguments.kind)
    if arguments.json:
        print_json(listing)
        return
    if arguments.markdown:
        print(as_markdown(listing))
        return
    if arguments.options:
        for each in listing["components"]:
            serves = f", for {each['modality']}" if each["modality"] else ""
            print(f"{each['kind']} {each['name']} ({each['package']}{serves}): {each['summary']}")
            for option in each["options"]:
                print(f"    {option['name']} = {option['default']} ({option['type']}) {option['description']}".rstrip())
    else:
        columns = ["kind", "name", "plugin", "package", "version"]
        print_table(columns, ([each[key] or "" for key in columns] for each in listing["components"]), text_columns=5)
    for each in listing["switched_off"]:
        print(f"switched off: {each['plugin']} of {each['package']}")
    for each in listing["broken"]:
        print(f"broken: {each['plugin']} of {each['package']}: {each['reason']}")


def _new(arguments: Namespace) -> None:
    from haltwise.registry.registry import Registry
    from haltwise.testing.scaffold import new_plugin

    folder = Path(arguments.target).expanduser()
    names = new_plugin(folder, Registry(arguments.plugin))
    module = folder / f"haltwise_{names['name']}.py"
    report = {"folder": str(folder), "module": str(module), "modality": names["name"], "package": names["package"]}
    place, file = shlex.quote(str(folder)), shlex.quote(str(module))
    tell(
        arguments,
        report,
        f"Made {folder}. Your modality is in {module}. Next:\n"
        f"  haltwise plugins check {place}\n"
        f"  haltwise train {place}/config.yaml --plugin {file} --data {place}/data --out runs/{names['name']}\n"
        f"  pip install -e {place}{'/' * (folder.parent == Path())}    # after which no command needs --plugin",
    )


def _check(arguments: Namespace) -> None:
    from haltwise.testing.conformance import run_checks

    results = run_checks(
        arguments.target, arguments.data, (), arguments.config, arguments.overrides, arguments.device, arguments.plugin
    )
    failures = sum(each["status"] == "failed" for each in results)
    if arguments.json:
        print_json({"passed": not failures, "checks": results})
    else:
        for (kind, name), group in groupby(results, key=lambda each: (each["kind"], each["name"])):
            print(f"{spoken(kind)} {name}")
            for each in group:
                status = each["status"].replace("failed", "FAILED")
                print(f"  {status:<8}{each['check']}{': ' * bool(each['message'])}{one_line(each['message'])}")
    if failures:
        raise HaltwiseError(f"the plugin fails {failures} check{'s' * (failures > 1)}.")
