"""Shell completions for each kind of value. Typer filters them by what was typed."""

import dataclasses
import importlib.util
import typing

import typer


def algorithms() -> list[str]:
    from rlserve.training.config import AnyConfig

    return [config.algorithm for config in typing.get_args(AnyConfig)]


def settings(context: typer.Context, incomplete: str) -> list[str]:
    """Offers `KEY=` for the named algorithm's settings, and after the `=`, the key's values if it has only a few."""
    from rlserve.training.config import AnyConfig

    typed = {context.params.get("algorithm"), *context.args}
    configs = [each for each in typing.get_args(AnyConfig) if each.algorithm in typed] or typing.get_args(AnyConfig)
    kinds = {field.name: field.type for config in configs for field in dataclasses.fields(config)}
    key, has_equals, _ = incomplete.partition("=")
    if not has_equals:
        return [f"{name}=" for name in kinds]
    values = ("true", "false") if kinds.get(key) is bool else typing.get_args(kinds.get(key))
    return [f"{key}={value}" for value in values if isinstance(value, str)]


def environments() -> list[str]:
    if importlib.util.find_spec("gymnasium") is None:
        return []
    from rlserve.environments import registered_ids

    return registered_ids()


def waivers() -> list[tuple[str, str]]:
    from rlserve_runtime.compatibility.rules import Rule

    return [(f"{rule.name}=", rule.purpose) for rule in Rule if rule.waivable]


def devices() -> list[str]:
    return ["cpu", "cuda", "webgpu", "auto"]


def engines() -> list[str]:
    return ["auto", "native", "fused", "onnxruntime", "tensorflow"]
