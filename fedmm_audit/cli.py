"""The `fedmm-audit` command."""

import sys
import traceback
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fedmm_audit.config.presets import KINDS, find_presets, parse_yaml, read_summary, to_yaml
from fedmm_audit.errors import InputError, RunError, suggest
from fedmm_audit.printable import for_terminal
from fedmm_audit.version import __version__

if TYPE_CHECKING:
    from fedmm_audit.api import AuditResult

USAGE = """\
Audit what federated learning leaks, and what each defense costs.

  fedmm-audit scenario=NAME|FILE [KEY=VALUE ...]   run an audit
  fedmm-audit scenario=NAME|FILE [...] --cfg       print its settings instead
  fedmm-audit from=DIR [gate=POLICY]               redraw or gate a finished run
  fedmm-audit --list                               scenarios, datasets, defenses and attacks
  fedmm-audit --clear-cache [cache=DIR]            delete cached data, models and results
  fedmm-audit --help | --version

Examples:
  fedmm-audit scenario=dlg_vs_pruning
  fedmm-audit scenario=dlg_vs_pruning data=my/manifest.csv train.rounds=50 'seeds=[0,1]'

Any setting that --cfg prints can be a KEY. So can out=DIR, cache=DIR, gate=POLICY, workers=N,
device=auto|cpu|cuda and cluster=local|HOST:PORT.
Exit status: 0 done, 1 a gate rule failed, 2 bad input, 3 a gate rule was inconclusive,
4 training or an attack crashed."""
_FLAGS = ("--help", "--version", "--list", "--cfg", "--clear-cache")


def main(arguments: Sequence[str] | None = None) -> int:
    try:
        return _dispatch_command(
            *_parse_arguments(sys.argv[1:] if arguments is None else arguments)
        )
    except (InputError, RunError, OSError) as error:
        print(for_terminal(f"fedmm-audit: {error}", sys.stderr.encoding), file=sys.stderr)
        return 2 if isinstance(error, InputError) else 4
    except KeyboardInterrupt:
        print("fedmm-audit: interrupted. The same command resumes from here.", file=sys.stderr)
        return 130
    except Exception:
        # Python's own status for an uncaught exception is 1, which here means a failed rule.
        traceback.print_exc()
        return 4


def _parse_arguments(arguments: Sequence[str]) -> tuple[set[str], dict[str, Any]]:
    flags, settings = set(), {}
    for argument in arguments:
        key, equals, text = argument.partition("=")
        if argument in (*_FLAGS, "-h"):
            flags.add(argument)
        elif argument.startswith("-"):
            raise InputError(f"There is no option {argument}. {suggest(argument, _FLAGS)}")
        elif not (key and equals and text):
            raise InputError(f"{argument!r} is not KEY=VALUE, as in scenario=dlg_vs_pruning.")
        elif key in settings:
            raise InputError(f"{key} is given twice.")
        else:
            # An IPv6 address opens with a bracket too.
            structured = text == "null" or (text.startswith(("[", "{")) and key != "cluster")
            settings[key] = parse_yaml(text, argument) if structured else text
    return flags, settings


def _dispatch_command(flags: set[str], settings: dict[str, Any]) -> int:
    # Each branch imports only what it needs, which keeps help and errors quick.
    if flags & {"--help", "-h"}:
        print(USAGE)
    elif "--version" in flags:
        print(f"fedmm-audit {__version__}")
    elif "--list" in flags:
        _list_presets()
    elif "--clear-cache" in flags:
        from fedmm_audit.cache import Cache

        _allow_only(settings, "cache")
        cache = Cache.from_root(Path(settings["cache"]) if settings else None)
        cache.clear()
        print(f"Cleared the cache in {cache.root}")
    elif "from" in settings:
        from fedmm_audit.api import redraw

        _allow_only(settings, "from", "gate")
        return _print_result(redraw(settings["from"], settings.get("gate")))
    elif "scenario" not in settings:
        raise InputError(f"Name a scenario with scenario=NAME.\n\n{USAGE}")
    elif "--cfg" in flags:
        from fedmm_audit.config.scenario import load_scenario

        print(to_yaml(load_scenario(settings.pop("scenario"), settings).resolved), end="")
    else:
        from fedmm_audit.api import audit

        return _print_result(audit(settings.pop("scenario"), settings, progress=True))
    return 0


def _print_result(result: AuditResult) -> int:
    print(for_terminal(repr(result), sys.stdout.encoding))
    return result.exit_status


def _allow_only(settings: dict[str, Any], *allowed: str) -> None:
    if others := sorted(settings.keys() - set(allowed)):
        raise InputError(
            f"{others[0]} has no effect here; only {' and '.join(allowed)} may be given."
        )


def _list_presets() -> None:
    for kind in KINDS:
        print(f"{kind}:")
        for name, (path, *_) in find_presets(kind).items():
            print(f"  {name:<24}{read_summary(path)}")
