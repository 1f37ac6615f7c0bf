import io

import openpyxl
import pytest

from fedmm_audit.errors import InputError

ROWS = [
    ["label", "client", "image", "text"],
    ["cat", "007", "0.png", "NA"],
    ["dog", 7, "1.png"],
    [3, 7.0, None, " naïve cat "],
]
CSV = "label,client,image,text\ncat,007,0.png,NA\ndog,7,1.png,\n3,7,,naïve cat\n"


def write_workbook(**sheets):
    workbook, file = openpyxl.Workbook(), io.BytesIO()
    for name, rows in sheets.items():
        sheet = workbook.create_sheet(name)
        for row in rows:
            sheet.append(row)
    workbook.save(file)
    return file.getvalue()


@pytest.mark.parametrize(
    ("sheets", "options"),
    [
        ({"data": ROWS}, {}),
        ({"notes": [["by", "me"]], "data": [["Title"], [], *ROWS[:2], [], *ROWS[2:]]}, {}),
        ({"data": [[None, *row] for row in ROWS]}, {}),
        ({"old": ROWS[:2], "new": ROWS}, {"sheet": "new"}),
    ],
)
def test_a_workbook_gives_the_same_dataset_as_a_csv(prepare_manifest, sheets, options):
    dataset = prepare_manifest(write_workbook(**sheets), "m.xlsx", **options)
    assert dataset.digest == prepare_manifest(CSV).digest


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (write_workbook(), {}, "it is empty"),
        (write_workbook(a=ROWS, b=ROWS), {}, r"'a', 'b' all have .* data\.sheet"),
        (write_workbook(data=ROWS), {"sheet": "dta"}, "Did you mean 'data'"),
        (write_workbook(data=[*ROWS, [1, 2, 3, 4, "note"]]), {}, "row 5 has 5"),
        (CSV, {}, "Cannot read the manifest"),
    ],
    ids=range(5),
)
def test_errors_name_the_cause(prepare_manifest, content, options, message):
    with pytest.raises(InputError, match=message):
        prepare_manifest(content, "m.xlsx", **options)
