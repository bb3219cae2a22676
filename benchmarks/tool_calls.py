"""Counts what becomes of 30 requests for a tool call: python benchmarks/tool_calls.py -w MODEL

The arguments are those of `rlx-run serve`. It fails if a well-formed call comes back as text.
"""

import json
import re
import sys
from collections import Counter
from contextlib import suppress
from typing import Any

from served import serving

# By name: what the tool does, the types of its arguments, and requests that need it.
TOOLS: dict[str, tuple[str, dict[str, str], list[str]]] = {
    "add": (
        "Adds two numbers.",
        {"a": "number", "b": "number"},
        [
            "Add 1234 and 4321.",
            "What is 0.25 plus -17.5?",
            "Work out 12 + 30, and also 700 + 9.",
            "Addiere 88 und 412.",
            "I have 3141 marbles and get 5926 more. How many is that?",
        ],
    ),
    "get_weather": (
        "Gives the current weather in a city.",
        {"city": "string"},
        [
            "Is it raining in Oslo?",
            "Compare the weather in Lima, Cairo and Perth.",
            "weather são paulo",
            "What is the weather like in 東京 now?",
            "Do I need a coat in Chicago today?",
        ],
    ),
    "send_email": (
        "Sends an email.",
        {"to": "string", "subject": "string", "body": "string"},
        [
            "Email team@example.com that the meeting has moved to Friday.",
            'Write to help@example.org with the subject "Refund", and ask for my money back.',
            "Send a two-line poem about rain to poems@example.net.",
            "Tell a@example.com and b@example.com, in separate emails, that the build is fixed.",
            "Mail the text {done: true} to log@example.com.",
        ],
    ),
    "read_file": (
        "Returns the text of a file.",
        {"path": "string"},
        [
            "Show me /etc/hostname.",
            "What does README.md say?",
            "Open C:\\Users\\Public\\notes.txt",
            "Read setup.py and then pyproject.toml.",
            "Summarize the file 'annual report.txt'.",
        ],
    ),
    "set_alarm": (
        "Sets an alarm.",
        {"hour": "integer", "minute": "integer", "repeats": "boolean"},
        [
            "Wake me at 6:45, just this once.",
            "Set a daily alarm for half past seven.",
            "alarm 22:00",
            "I need alarms at 8:00 and 8:15.",
            "Please remind me every day at noon.",
        ],
    ),
    "get_time": (
        "Gives the current time.",
        {},
        [
            "What time is it?",
            "Quelle heure est-il ?",
            "Check the clock for me.",
            "Is it past midnight yet?",
            "Tell me the time, please.",
        ],
    ),
}


def declared(name: str) -> dict[str, Any]:
    description, types, _ = TOOLS[name]
    properties = {argument: {"type": kind} for argument, kind in types.items()}
    parameters = {"type": "object", "properties": properties, "required": list(types)}
    function = {"name": name, "description": description, "parameters": parameters}
    return {"type": "function", "function": function}


def holds_a_call(text: str) -> bool:
    """Anywhere in the text, whatever surrounds it."""
    for brace in re.finditer("{", text):
        with suppress(ValueError):
            match json.JSONDecoder().raw_decode(text, brace.start())[0]:
                case {"name": str(name), "arguments": dict()} if name in TOOLS:
                    return True
    return False


def main() -> None:
    outcomes = Counter[str]()
    requests = [(name, text) for name, (*_, texts) in TOOLS.items() for text in texts]
    with serving(*sys.argv[1:]) as server:
        for number, (name, text) in enumerate(requests):
            body = {
                "messages": [{"role": "user", "content": text}],
                "tools": list(map(declared, TOOLS if number % 2 else [name])),
                "temperature": 0.7 if number % 3 == 2 else 0,
                "seed": number,
                "max_tokens": 250,
            }
            reply = server.call("/v1/chat/completions", body).json["choices"][0]["message"]
            content, calls = reply["content"] or "", reply.get("tool_calls") or []
            outcome = "left as text" if holds_a_call(content) else "called" if calls else "no call"
            outcomes[outcome] += 1
            print(f"{outcome:13}{text}", repr(content), [call["function"] for call in calls])
    print(dict(outcomes))
    sys.exit(outcomes["left as text"] > 0)


if __name__ == "__main__":
    main()
