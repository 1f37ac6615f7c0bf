"""Gate results formatted for the terminal, CI systems and pull requests."""

from xml.etree import ElementTree

from fedmm_audit.printable import printable
from fedmm_audit.reporting.escaping import escape_markdown
from fedmm_audit.reporting.formatting import format_count
from fedmm_audit.reporting.gate.evaluation import FAIL, INCONCLUSIVE, PASS, GateResult, RuleResult

GATE_FILES = ("gate.md", "junit.xml")
_HEADLINES = {PASS: "passed", FAIL: "failed", INCONCLUSIVE: "is inconclusive"}
_MAX_REASONS = 4
_CAUTION = "A pass means that these attacks did not break a limit. It is no proof of safety."


def format_gate_result(result: GateResult) -> str:
    lines = [_format_headline(result)]
    for rule_result in result.rule_results:
        lines.append(f"  {rule_result.outcome.upper():<14}{rule_result.rule.title}")
        lines += [f"{'':<18}{reason}" for reason in _truncate_reasons(rule_result)]
    return "\n".join(map(printable, [*lines, *result.assumptions]))


def render_gate_files(result: GateResult) -> dict[str, bytes]:
    rows = []
    for rule_result in result.rule_results:
        evidence = "<br>".join(map(escape_markdown, _truncate_reasons(rule_result)))
        rows.append(
            f"| {rule_result.outcome} | {escape_markdown(rule_result.rule.title)} | {evidence} |"
        )
    table = ["| Outcome | Rule | Evidence |", "|---|---|---|", *rows]
    lines = [
        f"### {_format_headline(result)}",
        "",
        *table,
        "",
        _CAUTION,
        *map(escape_markdown, result.assumptions),
        "",
    ]
    return dict(zip(GATE_FILES, ("\n".join(lines).encode(), _render_junit(result)), strict=True))


def _format_headline(result: GateResult) -> str:
    return (
        f"The privacy gate {_HEADLINES[result.outcome]}, on {format_count(result.seeds, 'seed')}."
    )


def _truncate_reasons(rule_result: RuleResult) -> list[str]:
    omitted_count = len(rule_result.reasons) - _MAX_REASONS
    return rule_result.reasons[:_MAX_REASONS] + [f"and {omitted_count} more, in junit.xml"] * (
        omitted_count > 0
    )


def _render_junit(result: GateResult) -> bytes:
    """An inconclusive rule is an error, since CI systems show a skipped test as green."""
    outcomes = [rule_result.outcome for rule_result in result.rule_results]
    counts = {
        "tests": len(outcomes),
        "failures": outcomes.count(FAIL),
        "errors": outcomes.count(INCONCLUSIVE),
    }
    root = ElementTree.Element("testsuites")
    suite = ElementTree.SubElement(
        root, "testsuite", {"name": "fedmm-audit"} | {k: str(v) for k, v in counts.items()}
    )
    for rule_result in result.rule_results:
        case = ElementTree.SubElement(
            suite, "testcase", classname="gate", name=printable(rule_result.rule.title)
        )
        reasons = list(map(printable, rule_result.reasons))
        tag = {PASS: "system-out", FAIL: "failure", INCONCLUSIVE: "error"}[rule_result.outcome]
        detail = ElementTree.SubElement(
            case, tag, {} if rule_result.outcome == PASS else {"message": reasons[0]}
        )
        detail.text = "\n".join(reasons)
    ElementTree.indent(root)
    return ElementTree.tostring(root, encoding="utf-8", xml_declaration=True)
