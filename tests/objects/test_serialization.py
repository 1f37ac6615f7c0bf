import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

from fedmm_audit.objects.serialization import StoredObject

SCRIPT = """
import torch
from torch import nn

GAIN = 2

def activate(x, floor=0):
    return GAIN * x.clamp(min=floor) if "a" in {"a", "b", "c"} else x

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(2, 2)
        self.temperature = 1.0
        self.tags = {"first", "second", "third"}

    def forward(self, x):
        return activate(self.layer(x)) / self.temperature

torch.manual_seed(0)
audited = Net(), lambda logits, labels: (logits - labels).abs().mean()
"""
EDITS = [
    ("/ self.temperature", "* self.temperature"),
    ("clamp(min", "clamp(max"),
    ("floor=0", "floor=1"),
    ("GAIN = 2", "GAIN = 3"),
    ("= 1.0", "= 2.0"),
    ("manual_seed(0)", "manual_seed(1)"),
    ("nn.Linear(2, 2)", "nn.Linear(2, 2).requires_grad_(False)"),
    (".abs()", ".square()"),
]


def run_as_main(source):
    namespace = {"__name__": "__main__"}
    exec(source, namespace)
    return namespace["audited"]


@pytest.mark.parametrize(("old", "new"), EDITS)
def test_an_edit_changes_the_digest(cache, old, new):
    sources = (SCRIPT, "\n# A comment.\n" + SCRIPT, SCRIPT.replace(old, new))
    original, commented, edited = (
        StoredObject.from_object(run_as_main(source), cache).digest for source in sources
    )
    assert original == commented != edited


def test_a_new_process_finds_the_same_digest_until_an_imported_file_changes(tmp_path):
    script = f"""{SCRIPT}
import helper
from pathlib import Path
from fedmm_audit.objects.fingerprint import compute_object_digest
print(compute_object_digest(audited))
Path("helper.py").write_text("WIDTH = 2")
print(compute_object_digest(audited))
"""
    digests = []
    for seed in ("1", "2"):
        (tmp_path / "helper.py").write_text("WIDTH = 1")
        (tmp_path / f"script{seed}.py").write_text("\n" * int(seed) + script)
        command = [sys.executable, f"script{seed}.py"]
        environment = os.environ | {"PYTHONHASHSEED": seed}
        digests.append(subprocess.check_output(command, cwd=tmp_path, env=environment).split())
    assert digests[0] == digests[1]
    assert digests[0][0] != digests[0][1]


def test_copies_keep_ties_and_never_see_each_others_writes(cache):
    module = nn.Sequential(nn.Linear(300, 300).requires_grad_(False), nn.Linear(300, 300))
    module[1].bias = module[0].bias
    stored = StoredObject.from_object(module, cache)
    assert len(stored.pickled) < 5000
    first = stored.load_copy()
    first[0].weight.zero_()
    second = stored.load_copy()
    torch.testing.assert_close(second.state_dict(), module.state_dict(), rtol=0, atol=0)
    assert second[1].bias is second[0].bias
    assert [p.requires_grad for p in second.parameters()] == [False, False, True]


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_copies_allocate_no_memory_for_weights_that_they_only_read(cache):
    def read_anonymous_kilobytes():
        return int(Path("/proc/self/status").read_text().split("RssAnon:")[1].split()[0])

    stored = StoredObject.from_object(nn.Linear(2000, 2000), cache)
    start = read_anonymous_kilobytes()
    copies = [stored.load_copy() for _ in range(8)]
    assert len({float(copy.weight.detach().sum()) for copy in copies}) == 1
    assert read_anonymous_kilobytes() - start < 16_000
