"""The output formats of `check`. Each escapes its text, so that a label cannot be read as markup."""

import dataclasses
from collections.abc import Iterator, Sequence

from rlserve.cli.output import print_json
from rlserve_runtime.compatibility.report import Finding, Report
from rlserve_runtime.support.messages import printable


def print_text(reports: Sequence[Report]) -> None:
    for report in reports:
        print(printable(f"{'ok  ' if report.ok else 'FAIL'} {_headline(report)}"))
        for finding in report.findings:
            print(*map(printable, _lines(finding)), sep="\n")


def print_as_json(reports: Sequence[Report]) -> None:
    files = [{"file": report.file, "ok": report.ok, **dataclasses.asdict(report)} for report in reports]
    print_json({"ok": all(reports), "files": files})


def print_junit(reports: Sequence[Report]) -> None:
    """Prints a test suite for each file, with a case for each finding and one passing case if the file is ok."""
    from xml.etree import ElementTree

    root = ElementTree.Element("testsuites", name="rlserve check")
    for report in reports:
        name = printable(report.file)
        counts = {"tests": len(report.findings) + report.ok, "failures": len(report.failures), "errors": 0}
        counts["skipped"] = sum(bool(finding.waived) for finding in report.findings)
        suite = ElementTree.SubElement(root, "testsuite", {key: str(n) for key, n in counts.items()}, name=name)
        if report.ok:
            case = ElementTree.SubElement(suite, "testcase", classname=name, name="check")
            ElementTree.SubElement(case, "system-out").text = printable(_headline(report))
        for finding in report.findings:
            title, text = printable(f"{finding.rule} at {finding.place}"), printable(str(finding))
            case = ElementTree.SubElement(suite, "testcase", classname=name, name=title)
            if finding in report.failures:
                ElementTree.SubElement(case, "failure", type=finding.rule, message=text).text = text
            elif finding.waived:
                ElementTree.SubElement(case, "skipped", message=text)
            else:
                ElementTree.SubElement(case, "system-out").text = f"{finding.level}: {text}"
    ElementTree.indent(root)
    print(ElementTree.tostring(root, encoding="us-ascii", xml_declaration=True).decode())


def print_github(reports: Sequence[Report]) -> None:
    def data(text: str) -> str:
        return printable(text).replace("%", "%25")

    for report in reports:
        file = data(report.file).replace(":", "%3A").replace(",", "%2C")
        for finding in report.findings:
            warns = finding.level == "warning" and not finding.waived
            kind = "error" if finding in report.failures else "warning" if warns else "notice"
            print(f"::{kind} file={file},title={finding.rule}::{data(str(finding))}")
        print(printable(f"{'ok  ' if report.ok else 'FAIL'} {_headline(report)}"))


def _headline(report: Report) -> str:
    drift = ", ".join(f"{key.replace('_', ' ')} {value:.4g}" for key, value in report.drift.items())
    return f"{report.file} (checked: {', '.join(report.checked)}{f': {drift}' if drift else ''})"


def _lines(finding: Finding) -> Iterator[str]:
    indent = " " * 12
    yield f"  {'waived' if finding.waived else finding.level:<10}{finding.rule} at {finding.place}"
    yield indent + finding.message
    if finding.change:
        yield f"{indent}Change: {finding.change}"
    if finding.waived:
        yield f"{indent}Reason: {finding.waived}"
    elif finding.fix != "Nothing.":
        yield f"{indent}To do: {finding.fix}"
