"""List what the installed plugins offer."""

from argparse import ArgumentParser, Namespace

from haltwise.cli.arguments import add_json
from haltwise.cli.output import print_json, print_table


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("action", choices=["list"])
    parser.add_argument("--options", action="store_true", help="also show each one's options; imports the plugins")
    add_json(parser)


def run(arguments: Namespace) -> None:
    from haltwise.extension.listing import list_plugins

    listing = list_plugins(arguments.plugin, with_options=arguments.options)
    if arguments.json:
        print_json(listing)
        return
    if arguments.options:
        for each in listing["components"]:
            print(f"{each['kind']} {each['name']} ({each['package']}): {each['summary']}")
            for option in each["options"]:
                print(f"    {option['name']} = {option['default']}: {option['description']}")
    else:
        columns = ["kind", "name", "plugin", "package", "version"]
        print_table(columns, ([each[key] or "" for key in columns] for each in listing["components"]), text_columns=5)
    for each in listing["broken"]:
        print(f"broken: {each['plugin']} of {each['package']}: {each['reason']}")
