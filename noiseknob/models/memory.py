"""The many ways in which torch says that memory ran out."""

import re

_WORDS = re.compile(
    "out of memory"  # CUDA and mps; also inside the compiler's errors.
    "|can't allocate memory|not enough memory"  # The CPU, on POSIX and on Windows.
    "|ALLOC_FAILED|ALLOCATION_FAILED"  # cuBLAS and cuDNN.
    "|unable to find an engine|Unable to find a valid cuDNN algorithm"  # cuDNN, with no room for any workspace.
)


def out_of_memory(error: BaseException) -> bool:
    import torch

    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    return isinstance(error, RuntimeError) and bool(_WORDS.search(str(error)))
