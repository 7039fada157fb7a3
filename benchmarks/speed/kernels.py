"""Counting the kernels that one pass of a loop launches, in the text of a compiled program."""

import re

_COMPUTATION = re.compile(r"^(?:ENTRY )?%(\S+) \([^\n]*\{\n(.*?)^\}", re.DOTALL | re.MULTILINE)
_FREE = re.compile(r" (?:parameter|get-tuple-element|tuple|constant|bitcast)\(")
_LOOP = re.compile(r" while\(.*body=%([\w.-]+)(?:.*known_trip_count\W+n\W+(\d+))?")
_CALL = re.compile(r" call\(.*to_apply=%([\w.-]+)")


def count(text: str, rollout_length: int) -> dict[str, int]:
    """For one step of the rollout and one of a minibatch. Copies count, and so does each pass of an inner loop."""
    lines = {name: body.splitlines() for name, body in _COMPUTATION.findall(text)}

    def launches(name: str) -> int:
        total = 0
        for line in lines[name]:
            if loop := _LOOP.search(line):
                total += int(loop[2] or 1) * launches(loop[1])
            elif (call := _CALL.search(line)) and "small_call" not in line:
                total += launches(call[1])
            else:
                total += not _FREE.search(line.split(", metadata=")[0])
        return total

    loops = [(body, int(trips or 0), "\n".join(lines[body])) for body, trips in _LOOP.findall(text)]
    acting = [body for body, trips, code in loops if trips == rollout_length and "dot_general" in code]
    learning = [body for body, _, code in loops if re.search(r"transpose\(jvp.*dot_general", code)]
    return {"rollout_step": min(map(launches, acting)), "minibatch_step": min(map(launches, learning))}
