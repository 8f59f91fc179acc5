"""JUnit XML: a suite for each file, and a case for each check, comparison and hazard."""

from xml.etree import ElementTree
from xml.etree.ElementTree import Element, SubElement

from qconvert.errors import printable
from qconvert.verify.report import NOTHING_CHECKED, Report
from qconvert.verify.reports import Results

OUTCOMES = {"failed": "failure", "unchecked": "failure", "passed": None}
COUNTS = {"tests": "testcase", "failures": "failure", "errors": "error", "skipped": "skipped"}


def junit(results: Results) -> bytes:
    root = Element("testsuites", name="qconvert verify")
    for file, result in results.items():
        suite = SubElement(root, "testsuite", name=printable(file))
        if isinstance(result, Report):
            _add_cases(suite, result)
        else:
            _case(suite, "the file can be checked", "error", str(result))
    for element in (root, *root):
        element.attrib |= {name: str(len(list(element.iter(tag)))) for name, tag in COUNTS.items()}
    del root.attrib["skipped"]  # the JUnit schema allows it only on a suite
    ElementTree.indent(root)
    return ElementTree.tostring(root, "utf-8", xml_declaration=True)


def _add_cases(suite: Element, report: Report) -> None:
    for check in report.steps:
        text = check.reason or f"worst error against {check.oracle}, in steps: {check.worst_error:g}"
        _case(suite, f"{check.index} {check.name}: {check.operator}", OUTCOMES[check.verdict], text)
    if report.is_empty:
        _case(suite, "a step is checked", "failure", NOTHING_CHECKED)
    for each in report.comparisons:
        _case(suite, f"{each.kind} {each.reference}", None if each.passed else "failure", each.describe())
    for hazard in report.hazards:
        outcome = "failure" if report.strict else None
        _case(suite, f"{hazard.name}: {hazard.kind} hazard", outcome, f"{hazard.detail}. {hazard.remedy}")
    SubElement(suite, "system-out").text = "\n".join([report.summary(), *report.notes])


def _case(suite: Element, name: str, outcome: str | None, text: str) -> None:
    """Adds a test case. Control characters are spelt out, since XML cannot hold them even escaped."""
    case = SubElement(suite, "testcase", classname=suite.attrib["name"], name=printable(name))
    attributes = {"message": printable(text)} if outcome else {}
    SubElement(case, outcome or "system-out", attributes).text = printable(text)
