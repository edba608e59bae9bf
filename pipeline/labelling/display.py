"""Prompts and replies as a labeller sees them: turns made of plain blocks of text.

Only the fields named here are ever shown, so a model's name or a score on a message cannot sway anyone.
"""

import json
import re
from typing import Any, Literal, TypedDict

from ...data.records import Content, Message, Pair, Prompt, Winner

# A fenced code block, or a model's reasoning. Either may run to the end of a reply that was cut short.
_SPECIAL = re.compile(
    r"(?P<code>^[ \t]*(?P<fence>```+)[^`\n]*\n.*?(?:^[ \t]*(?P=fence)`*[ \t\r]*$\n?|\Z))"
    r"|(?P<reasoning><think>.*?(?:</think>\n?|\Z))",
    re.DOTALL | re.MULTILINE,
)


class Block(TypedDict):
    kind: Literal["text", "code", "reasoning", "call"]
    text: str


class Turn(TypedDict):
    role: str | None  # None for plain text
    blocks: list[Block]


def sides(pair: Pair, swapped: bool) -> tuple[Content, Content]:
    """The replies in the order in which they are shown."""
    return (pair.response_b, pair.response_a) if swapped else (pair.response_a, pair.response_b)


def unswap(winner: Winner, swapped: bool) -> Winner:
    """The stored side of the reply that won as shown."""
    if not swapped or winner == "tie":
        return winner
    return "b" if winner == "a" else "a"


def turns(content: Content | Prompt) -> list[Turn]:
    if isinstance(content, Prompt):
        tools = Turn(role="tools", blocks=[Block(kind="code", text=_json(content.tools))])
        return ([tools] if content.tools else []) + turns(content.content)
    if isinstance(content, str):
        return [Turn(role=None, blocks=_split(content))]
    return [Turn(role=str(message["role"]), blocks=_blocks(message)) for message in content]


def transcript(content: Content | Prompt) -> str:
    """The same as one text, for a spreadsheet's cell or a language model. Plain text is left as it is."""
    labels = {"reasoning": "[reasoning]\n{}\n[end of reasoning]\n", "call": "\n[tool call]\n{}"}
    parts = []
    for turn in turns(content):
        if turn["role"] is None:
            parts.append("".join(block["text"] for block in turn["blocks"]))
        else:
            text = "".join(labels.get(block["kind"], "{}").format(block["text"]) for block in turn["blocks"])
            parts.append(f"[{turn['role']}]\n{text}")
    return "\n\n".join(parts)


def _blocks(message: Message) -> list[Block]:
    thought = message.get("reasoning_content") or message.get("reasoning") or message.get("thinking")
    blocks = [Block(kind="reasoning", text=str(thought))] if thought else []
    content = message.get("content") or ""
    blocks += _split(content) if isinstance(content, str) else [Block(kind="code", text=_json(content))]
    for call in message.get("tool_calls") or []:
        blocks.append(Block(kind="call", text=_call(call)))
    return blocks


def _call(call: Any) -> str:
    """Without the call's id, whose form gives its provider away."""
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or "name" not in function:
        return _json(call)
    arguments = function.get("arguments", {})
    return f"{function['name']}({arguments if isinstance(arguments, str) else _json(arguments)})"


def _split(text: str) -> list[Block]:
    """Blocks whose texts, joined, are exactly `text`."""
    blocks, start = [], 0
    for match in _SPECIAL.finditer(text):
        blocks.append(Block(kind="text", text=text[start : match.start()]))
        blocks.append(Block(kind="code" if match["code"] else "reasoning", text=match[0]))
        start = match.end()
    blocks.append(Block(kind="text", text=text[start:]))
    return [block for block in blocks if block["text"]]


def _json(value: Any) -> str:
    return json.dumps(value, indent=2, ensure_ascii=False)
