"""Where, and in what precision, a model runs."""

import torch

from haltwise.errors import HaltwiseError, suggest

_AUTOCAST = {"32": None, "32-true": None, "bf16-mixed": torch.bfloat16, "16-mixed": torch.float16}


def choose_device(name: str | torch.device | None) -> torch.device:
    """The named device, tried out; by default the machine's accelerator, or else the CPU."""
    return named_device(name) or torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")


def named_device(name: str | torch.device | None) -> torch.device | None:
    """`None` if the choice is left to us."""
    if name in (None, "auto"):
        return None
    try:
        device = torch.device(name or "")
        torch.zeros(1, device=device).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        cause = str(error).partition("\n")[0].partition(". ")[0]
        raise HaltwiseError(f"the device {str(name)!r} cannot be used here: {cause}. Try --device cpu.") from error
    return device


def autocast_dtype(precision: str) -> torch.dtype | None:
    if str(precision) not in _AUTOCAST:
        raise HaltwiseError(f"unknown precision {precision!r}. {suggest(str(precision), _AUTOCAST)}")
    return _AUTOCAST[str(precision)]
