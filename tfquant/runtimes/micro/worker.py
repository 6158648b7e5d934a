"""A script that holds one interpreter. It runs as a process of its own, since a kernel's failed check aborts.

It reads the file's bytes and answers with the arena's size; then it answers each list of inputs with the outputs.
"""

import os
import pickle
import re
import resource
import sys
from typing import BinaryIO

# More than any microcontroller has.
_LARGEST_ARENA = 2**27


def serve(requests: BinaryIO, answers: BinaryIO) -> None:
    """Answers until the requests end."""
    from tflite_micro import runtime

    def answer(value: object) -> None:
        pickle.dump(value, answers)
        answers.flush()

    def loads_in(arena_size: int) -> bool:
        """In a child, since some kernels crash when they run out of memory."""
        if child := os.fork():
            return not os.waitpid(child, 0)[1]
        try:
            runtime.Interpreter.from_bytes(content, arena_size=arena_size)
            os._exit(0)
        finally:
            os._exit(1)

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    content, output_count, log = pickle.load(requests)
    interpreter = runtime.Interpreter.from_bytes(content, arena_size=_LARGEST_ARENA)
    interpreter.print_allocations()
    with open(log) as lines:  # noqa: PTH123
        sizes = {part: int(size) for part, size in re.findall(r"Arena allocation (\w+) (\d+)", lines.read())}
    # Planning the memory takes memory too, which for small tensors is more than they then need.
    too_small = (sizes["total"] - 1) // 16 * 16
    size = too_small + 16
    while not loads_in(size):
        too_small, size = size, size + 4 * (size - too_small)
    while size - too_small > 16:
        middle = (too_small + size) // 32 * 16
        too_small, size = (too_small, middle) if loads_in(middle) else (middle, size)
    os.truncate(log, 0)
    answer(size)

    while True:
        for index, x in enumerate(pickle.load(requests)):
            interpreter.set_input(x, index)
        interpreter.invoke()
        answer([interpreter.get_output(index) for index in range(output_count)])


if __name__ == "__main__":
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    serve(sys.stdin.buffer, answers)
