"""Generated problems of known difficulty, for `haltwise probe`."""

import haltwise

_PROBLEMS = {
    "sequences": ("Parity", "Addition", "Copy", "Reverse", "S5"),
    "lookups": ("Recall", "Pointers", "Connectivity"),
}


@haltwise.hookimpl
def register_problems(register: haltwise.Register) -> None:
    for module, classes in _PROBLEMS.items():
        for name in classes:
            register(name.lower(), f"haltwise_probes.{module}:{name}")


@haltwise.hookimpl
def register_modalities(register: haltwise.Register) -> None:
    register("symbols", "haltwise_probes.symbols:Symbols")


@haltwise.hookimpl
def register_encoders(register: haltwise.Register) -> None:
    register("symbols", "haltwise_probes.symbols:SymbolEmbedding")
