"""A CPU that poses as a GPU, so that tests can see where the host would have to wait for one.

Tensors stay where they are. Those that were moved to "cuda", or made there, are marked, and so is all that comes of
them. As on a GPU, an operation refuses to mix them with the host's.
"""

import traceback
from contextlib import contextmanager
from unittest import mock

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

GPU = torch.device("cuda", 0)
_DOWNLOADS = {"numpy", "tolist", "item", "cpu", "__bool__", "__int__", "__float__", "__index__"}
_SIZED_BY_VALUES = {"nonzero", "masked_select", "unique", "bincount"}
_FROM_THE_HOST = {"tensor", "as_tensor", "new_tensor"}
_INDEXING = {"__getitem__", "__setitem__"}


def is_there(tensor):
    return getattr(tensor, "_is_there", False)


def _is_gpu(place):
    return isinstance(place, str | torch.device) and str(place).startswith("cuda")


class Accelerator(TorchFunctionMode):
    """`waits` and `uploads` list the lines that caused each. An upload from pinned memory need not wait."""

    def __init__(self):
        super().__init__()
        self.waits, self.uploads = [], []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
        has_any = any(map(is_there, tensors))
        if name == "__get__" and has_any:
            posed = {"device": GPU, "is_cuda": True, "is_cpu": False}
            if func.__self__.__name__ in posed:
                return posed[func.__self__.__name__]
        if name == "pin_memory":
            (pinned := args[0].clone())._is_pinned = True
            return pinned
        if name == "to":
            return self._moved(*args, **kwargs)
        is_made_there = _is_gpu(kwargs.get("device"))
        if (has_any or is_made_there) and self._has_to_wait(name, args, kwargs):
            self._note(self.waits)
        if has_any and name not in {*_INDEXING, "ctc_loss"}:
            assert all(is_there(each) or each.dim() == 0 for each in tensors), f"{name} mixes the host and the device"
        if name == "numpy":
            assert kwargs.get("force") or not has_any, "a tensor on a GPU has no NumPy view"
        result = func(*args, **kwargs | ({"device": "cpu"} if is_made_there else {}))
        if name == "cpu":
            return result.clone()
        if is_made_there or (has_any and "device" not in kwargs):
            for each in (each for each in tree_leaves(result) if isinstance(each, torch.Tensor)):
                each._is_there = True
        return result

    @staticmethod
    def _has_to_wait(name, args, kwargs):
        if name in _INDEXING:
            parts = args[1] if isinstance(args[1], tuple) else [args[1]]
            indices = [each for each in parts if isinstance(each, torch.Tensor | list)]
            return any(not is_there(each) or each.dtype == torch.bool for each in indices)
        if name == "repeat_interleave":
            return isinstance(args[-1], torch.Tensor) and "output_size" not in kwargs
        return name in _DOWNLOADS | _SIZED_BY_VALUES | _FROM_THE_HOST

    def _moved(self, tensor, *args, non_blocking=False, **kwargs):
        given = [*args, *kwargs.values()]
        places = [each for each in given if isinstance(each, str | torch.device | torch.Tensor)]
        goes_there = any(_is_gpu(each) or is_there(each) for each in places) if places else is_there(tensor)
        on_host = ["cpu" if _is_gpu(each) else each for each in args]
        moved = tensor.to(*on_host, **{key: "cpu" if _is_gpu(each) else each for key, each in kwargs.items()})
        if goes_there != is_there(tensor):
            moved = moved.clone()
            self._note(self.uploads if non_blocking and getattr(tensor, "_is_pinned", False) else self.waits)
        moved._is_there = goes_there
        return moved

    @staticmethod
    def _note(events):
        ours = traceback.StackSummary.extract(traceback.walk_stack(None), lookup_lines=False)
        frame = next((e for e in ours if "haltwise" in e.filename and "indexing" not in e.filename), ours[0])
        events.append(f"{frame.filename.rpartition('/')[2]}:{frame.name}")


def flash_by_hand(queries, keys, values, query_bounds, key_bounds, most_queries, most_keys, *, scale, window_size):
    """`varlen_attn`, with the demands that its kernel makes."""
    with torch._C.DisableTorchFunction():
        assert queries.dtype == keys.dtype == values.dtype in (torch.float16, torch.bfloat16)
        assert query_bounds.dtype == key_bounds.dtype == torch.int32
        assert queries.shape[1:] == keys.shape[1:] == values.shape[1:] and queries.shape[2] % 8 == 0
        assert all(each.stride(2) == 1 for each in (queries, keys, values))
        asking, seen = query_bounds.diff().tolist(), key_bounds.diff().tolist()
        assert max(asking) <= most_queries <= min(window_size) >= most_keys >= max(seen)
        sequences = zip(queries.split(asking), keys.split(seen), values.split(seen), strict=True)
        found = [F.scaled_dot_product_attention(*(e.transpose(0, 1) for e in each), scale=scale) for each in sequences]
        (attended := torch.cat(found, dim=1).transpose(0, 1))._is_there = True
    return attended


@contextmanager
def simulated_gpu(*modules):
    """With these modules on it."""
    weights = [each for module in modules for each in (*module.parameters(), *module.buffers())]
    for each in weights:
        each._is_there = True
    try:
        with (
            mock.patch("torch.nn.attention.varlen.varlen_attn", side_effect=flash_by_hand) as flash,
            mock.patch("haltwise.model.attention._has_flash", return_value=True),
            Accelerator() as accelerator,
        ):
            accelerator.flash = flash
            yield accelerator
    finally:
        for each in weights:
            each._is_there = False
