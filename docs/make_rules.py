"""Writes docs/rules.md from the code: python docs/make_rules.py"""

from pathlib import Path

from rlserve_runtime.compatibility.rules import Rule

HEAD = """# Rules

<!-- Made by docs/make_rules.py from runtime/rlserve_runtime/compatibility/rules.py. -->

Each finding of [`check`](check.md), `load(expect=...)` and [`swap`](swap.md) names one of these rules. An id is never
reused or given another meaning. A breaking finding fails the check, a warning fails it only with `--strict`, and a note
never does.

| id | level | what it means | what to do |
|---|---|---|---|
"""


def page():
    levels = {rule: rule.level + ("" if rule.waivable else ", cannot be waived") for rule in Rule}
    return HEAD + "".join(f"| `{rule.name}` | {levels[rule]} | {rule.purpose} | {rule.fix} |\n" for rule in Rule)


if __name__ == "__main__":
    Path(__file__).with_name("rules.md").write_text(page(), encoding="utf-8")
