import dataclasses

from rlserve.cli.arguments import AsJson
from rlserve.cli.output import print_json, table
from rlserve_runtime.support.messages import printable


def command(as_json: AsJson = False) -> None:
    """Show which devices can run a policy here, and why the others cannot.

    \b
    Example:
      rlserve devices
    """
    from rlserve_runtime.engines.gpu.discovery import package_clash, survey

    found, clash = survey(), package_clash()
    if as_json:
        print_json({"devices": [dataclasses.asdict(each) for each in found], "warnings": [clash] if clash else []})
        return
    rows = [(each.device, "yes" if each.usable else "no", each.detail) for each in found]
    print(table([("device", "usable", "detail"), *rows]))
    if clash:
        print(f"warning: {printable(clash)}")
