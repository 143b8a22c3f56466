import csv
import datetime
import io
import json
import re
import zipfile
from pathlib import Path

import openpyxl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lightning_unlearn import UnlearnError
from lightning_unlearn.store.id_files import MAX_BYTES, MAX_ROWS, read_id_file, suggest

IDS = ["007", "12", "zoë"]
TABLE = "email,id\na@x.org,007\nb@x.org,12\nc@x.org,zoë\n"


def saved(content, name="ids.csv"):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return name


def workbook(*rows, edit=None, **sheets):
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    for name, other_rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in other_rows:
            sheet.append(row)
    if edit:
        edit(book.active)
    book.save("ids.xlsx")
    return "ids.xlsx"


def store_of(*ids):
    return lambda values: set(values) & set(ids)


@pytest.mark.parametrize(
    "content",
    [
        "007\n12\nzoë",
        "007\r\n12\r\nzoë\r\n\x1a",
        "007\r12\rzoë\r",
        "\n  007 \n\n\xa012\u200b\n   \nzoë\t\n",
        '"007"\n "12" \n"zoë"\n',
        "007,\n12,\nzoë,\n",
        "007;;\n;;\n12;;\nzoë;;\n",
        "Sample ID\n007\n12\nzoë\n",
        "Deletion requests, March\n2026-03-01\n\nid\n007\n12\nzoë\n",
        "id\n007\n\ufeffid\n12\nzoë\n007\n",
        "# asked in March\n007\n12\n# and later\nzoë\n",
        "```csv\nid\n007\n12\nzoë\n```\n",
        '["007", 12, "zoë"]',
        '{"ids": ["007", 12, " zoë "]}',
        '{"id": {"0": "007", "1": 12, "2": "zoë"}}',
        '{"id": "007"}\n\n{"id": 12}\r\n{"id": "zo\\u00eb"}\n',
    ],
)
def test_a_plain_list_as_people_save_it(content):
    assert read_id_file(saved(content, "ids.txt")).values == IDS


@pytest.mark.parametrize("column", ["id", " ID ", 2])
@pytest.mark.parametrize(
    "content",
    [
        TABLE.encode("utf-8-sig"),
        TABLE.replace(",", "\t").encode("utf-16"),
        TABLE.encode("utf-16-be"),
        TABLE.encode("utf-32"),
        TABLE.replace(",", ";"),
        TABLE.replace(",", " | "),
        "sep=;\r\n" + TABLE.replace(",", ";"),
        "Requests; March, 2026\n\n" + TABLE,
        "Requests,,\n,,\n" + TABLE.replace("\n", ",\n"),
        'name;id\nSmith, Ann;007\nRoe, Bo, Jr;"12"\n"Doe; ""J""";zoë\n',
        '[{"email": null, "id": "007"}, {"id": 12}, {"email": [], "id": "zoë"}]',
        '[["email", "id"], ["a", "007"], ["b", 12], ["c", "zoë"]]',
    ],
)
def test_a_table_as_people_save_it(content, column):
    assert read_id_file(saved(content), column).values == IDS


def test_json_lines_of_bare_values():
    assert read_id_file(saved('"007"\n12\n"zoë"\n', "ids.jsonl")).values == IDS


def test_ids_keep_their_spelling():
    ids = ["auth0|12", "#5", "1e3", "7.0", "NA", "null", "O'Neil", '5" disk', "[a]"]
    assert read_id_file(saved("\n".join(ids))).values == ids
    assert read_id_file(saved("[7.0, 12345678901234567890123]")).values == [
        "7.0",
        "12345678901234567890123",
    ]


def test_a_legacy_encoding_matters_only_inside_an_id():
    path = saved("id,name\n7,Müller\n".encode("cp1252"))
    assert read_id_file(path, "id").values == ["7"]
    with pytest.raises(UnlearnError, match=r"line 2 .* Save the file as UTF-8"):
        read_id_file(path, "name")


def test_every_row_that_is_not_an_id_is_noted():
    notes = read_id_file(saved('My list\n\nid,note\n1,"a\n2,b"\n# old\n1,c\n'), "id").notes
    assert sorted(notes) == [
        "ids.csv: 1 repeated id counted once.",
        "ids.csv: line 1 ('My list') was read as a title.",
        "ids.csv: line 3 ('id, note') was read as the header.",
        "ids.csv: line 6 ('# old') was read as a comment.",
        "ids.csv: lines 4 to 5 are one row, joined by quotes.",
    ]


def test_an_id_that_looks_like_a_header_or_a_title_is_not_dropped():
    path = saved("Ann Smith\nuser\nbob\n")
    for held, line in (("Ann Smith", 1), ("user", 2)):
        with pytest.raises(UnlearnError, match=rf"line {line} looks like .* --no-header"):
            read_id_file(path, known=store_of(held))
    assert read_id_file(path, header=False).values == ["Ann Smith", "user", "bob"]
    assert read_id_file(saved("12\nuser\n")).values == ["12", "user"]
    assert read_id_file(saved("12,user\n13,admin\n"), 1).values == ["12", "13"]


def test_a_header_in_other_words_is_an_id_unless_declared():
    path = saved("Kundennummer\n7\n")
    assert read_id_file(path).values == ["Kundennummer", "7"]
    assert read_id_file(path, header=True).values == ["7"]
    assert read_id_file(path, "Kundennummer").values == ["7"]


@pytest.mark.parametrize(
    ("content", "column", "message"),
    [
        ("", None, "holds no ids"),
        ("[]", None, "holds no ids"),
        ("id\n\n", None, "only the header 'id'"),
        (TABLE, None, r"several columns \('email', 'id'\).*--column"),
        (TABLE, "key", "no column 'key'.*'email', 'id'"),
        (TABLE, 3, "no column '3'"),
        ("1, 2, 3\n", None, "give each id a line of its own"),
        ("id\n1\n2,3\n", None, "line 3 has more cells"),
        ("1\n" * 40 + "2,3\n", None, "line 41 has more cells"),
        ("name,id\nSmith, Ann,7\n", "id", "line 2 has more cells"),
        ("id,email\n1,a@x.org\n,b@x.org\n", "id", "line 3 has no id .* 'b@x.org'"),
        ("id,id\n1,2\n", "id", "2 columns named 'id'"),
        ("5,x\nid,note\n6,y\n", "id", "line 1 holds '5' above the header"),
        ('1\n"2\n3\n', None, "line 2 has a quote that is not closed"),
        ('"1\n2"\n', None, "line 1 holds several values"),
        ("[1, null]", None, "entry 2 has no usable id: it holds null"),
        ("[1, true]", None, "entry 2 .* true"),
        ("[1, [2]]", None, "entry 2 .* a list"),
        ('[{"id": 1}, {"key": 2}]', "id", "entry 2 .* nothing"),
        ('{"id": 1, "id": 2}', None, "the key 'id' twice"),
        ('{"a": [1], "b": [2]}', None, "several members"),
        ('{"id": 1, "tags": ["a"]}', None, "several members"),
        ('{"id": 1}\n{"id": \n', None, "line 3, character 1 is not valid JSON"),
        ('{"id": 1}\n007\n', None, "line 2 is not valid JSON"),
        ('["\\ud800"]', None, "unknown encoding"),
        pytest.param("[" * 100_000, None, "nested too deeply", id="deep"),
        (b"id\n1234567\x00\n", None, "NUL byte"),
        ("id\n1".encode("utf-16")[:-1], None, "cut short"),
        (b"\xd0\xcf\x11\xe0\xa1", None, "old Excel workbook"),
        (b"PK\x03\x04 and no more", None, "not a readable xlsx"),
    ],
)
def test_what_cannot_be_read_is_refused_by_name(content, column, message):
    with pytest.raises(UnlearnError, match=rf"'ids\.csv'.*{message}"):
        read_id_file(saved(content), column)


@pytest.mark.parametrize(
    ("content", "column", "line"),
    [
        ("ticket,id\n100,p0\n# 101,p1\n", "id", 3),
        ("ticket;id\n# urgent, by phone;p0\n101;p1\n", 2, 2),
        ("id,name\np0,Ann\n# p 1,Bo\n", "id", 3),
        ("100\n# 101\n102\n", None, 2),
        ("a@x.org\n# b@x.org\n", None, 2),
        ("ann\n# bo\n", None, 2),
    ],
)
def test_a_comment_that_may_be_a_request_is_refused(content, column, line):
    with pytest.raises(UnlearnError, match=f"line {line} may be a comment or a request"):
        read_id_file(saved(content), column, known=store_of("bo"))


def test_a_comment_that_cannot_be_a_request_is_skipped():
    assert read_id_file(saved("n,id\n# 2 more to come\n#7,p0\n"), "id").values == ["p0"]
    assert read_id_file(saved("id\n# 2026-03-01\n1\n# by Ann, in March\n2\n")).values == ["1", "2"]


@pytest.mark.parametrize(
    "row",
    [
        ["", "Total", 8],
        ["", "GRAND TOTAL:", 8],
        ["", "Summe", 8],
        ["", "North Total", 8],
        ["", "Total (2 customers)", ""],
        ["", "(2 rows)", ""],
        ["Total", 2, 8],
        ["Count", 2, ""],
    ],
)
@pytest.mark.parametrize("more", [[], [["Cy", 1302, 1]]], ids=["last", "between"])
def test_a_total_is_never_an_id(row, more):
    rows = [["name", "id", "orders"], ["Ann", 1041, 3], ["Bo", 1187, 5], row, *more]
    text = "".join(",".join(map(str, cells)) + "\n" for cells in rows)
    for path in (saved(text), workbook(*rows)):
        with pytest.raises(UnlearnError, match=r"(line|row) 4 looks like a total"):
            read_id_file(path, "id")


def test_an_id_that_looks_like_a_total_or_a_footer_can_be_given():
    assert read_id_file(saved("ann\nsum\n"), known=store_of("sum")).values == ["ann", "sum"]
    assert read_id_file(saved('["Total", "# 1", "---"]')).values == ["Total", "# 1", "---"]
    for last in ("totally", "my photo 2.jpg", "Ann B Roe <ann@x.org>"):
        assert read_id_file(saved(f"1\n2\n{last}\n")).values == ["1", "2", last]


@pytest.mark.parametrize("footer", ["Exported by Ann on Monday\nPage 1 of 1", "Source: CRM"])
def test_a_footer_is_never_an_id(footer):
    with pytest.raises(UnlearnError, match="line 5 looks like a footer"):
        read_id_file(saved(f"id\n1\n2\n\n{footer}\n"))


def test_a_ruled_line_is_never_an_id():
    listed = read_id_file(saved(" id \n----\n  1\n  2\n"))
    assert listed.values == ["1", "2"]
    assert "line 2 was read as a ruled line" in listed.notes[1]


@pytest.mark.parametrize(
    "content", ["id,received\n", "Week 12\n\nid\n,\n", "id\n# none so far\n", "[]", '{"id": []}']
)
def test_a_list_that_plainly_names_nobody_may_be_allowed(content):
    listed = read_id_file(saved(content), "id", allow_empty=True)
    assert (listed.values, listed.notes[0]) == ([], "ids.csv: it lists no ids.")


@pytest.mark.parametrize("content", ["", " \n", "key,received\n", "Ann,p1\nname,id\n", "id\n"])
def test_a_list_that_may_have_lost_its_ids_is_not_taken_for_an_empty_one(content):
    with pytest.raises(UnlearnError, match=r"no ids|no column|only the header|also in the store"):
        read_id_file(saved(content), "id", known=store_of("id"), allow_empty=True)


def test_a_legacy_encoding_may_spell_the_column_and_pad_the_id():
    assert read_id_file(saved("n;Schlüssel\na;7\xa0\n".encode("cp1252")), "Schlüssel").values == [
        "7"
    ]


def test_a_legacy_row_appended_to_a_utf8_export():
    content = "id,name\n7,Zoë\n".encode("utf-8-sig") + "8,Müller\n".encode("cp1252")
    assert read_id_file(saved(content), "id").values == ["7", "8"]
    assert read_id_file(saved("id,n\r\n7,Zoë\r\n\x1a".encode("cp1252")), "id").values == ["7"]


def test_a_missing_file():
    with pytest.raises(UnlearnError, match=r"'gone\.csv': No such file"):
        read_id_file("gone.csv")


@settings(max_examples=60)
@given(
    rows=st.lists(
        st.tuples(*[st.text('ab7é,;"\t| ', max_size=6).map(lambda t: f"x{t}y")] * 2),
        min_size=1,
        unique_by=lambda row: row[1],
    ).filter(lambda rows: all("\t" not in row[1] for row in rows)),
    delimiter=st.sampled_from(",;\t"),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
)
def test_whatever_the_csv_module_writes_reads_back(rows, delimiter, quoting, encoding):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, quoting=quoting).writerows([("note", "id"), *rows])
    path = saved(text.getvalue().encode(encoding))
    assert read_id_file(path, "id").values == [row[1] for row in rows]


class TestWorkbooks:
    def test_a_title_a_margin_and_blank_rows(self):
        rows = [["March list"], [], [None, "id"], [None, "007"], [], [None, 12.0], [None, " zoë"]]
        assert read_id_file(workbook(*rows)).values == IDS

    def test_a_number_is_read_as_it_is_shown(self):
        def pad(sheet):
            sheet["A1"].number_format = "000"

        assert read_id_file(workbook([7], [7], [7.5], edit=pad)).values == ["007", "7", "7.5"]

    @pytest.mark.parametrize(
        ("value", "message"),
        [
            (datetime.date(2026, 3, 1), "did not keep as typed"),
            (1234567890123456789, "only 15 digits"),
            ("=A2+1", "a formula with no result"),
            ("#N/A", "the error #N/A"),
        ],
    )
    def test_a_cell_that_the_spreadsheet_spoiled(self, value, message):
        with pytest.raises(UnlearnError, match=f"row 3 .*{message}"):
            read_id_file(workbook(["id"], [1], [value]))

    def test_a_total_without_a_label(self):
        path = workbook(["id"], [1], [5], ["=COUNT(A2:A3)"])
        with zipfile.ZipFile(path) as old, zipfile.ZipFile("w.xlsx", "w") as new:
            for name in old.namelist():
                new.writestr(name, re.sub(b"<v ?/>|<v></v>", b"<v>2</v>", old.read(name)))
        with pytest.raises(UnlearnError, match=r"row 4 .* the total =COUNT"):
            read_id_file("w.xlsx")

    def test_several_sheets(self):
        path = workbook(["Read me first"], March=[["id"], [1]], April=[["key"], [2]], Empty=[])
        with pytest.raises(UnlearnError, match=r"'Sheet', 'March', 'April'\).*--sheet"):
            read_id_file(path)
        assert read_id_file(path, sheet="April").values == ["2"]
        by_column = read_id_file(path, "id")
        assert by_column.values == ["1"]
        assert "the sheet 'March'" in by_column.notes[0]

    def test_hidden_rows_are_read_and_noted(self):
        def hide(sheet):
            sheet.row_dimensions[2].hidden = True

        ids = read_id_file(workbook([1], [2], edit=hide))
        assert ids.values == ["1", "2"]
        assert "a filter hides" in ids.notes[0]

    def test_a_wrong_stated_size_loses_no_rows(self):
        with zipfile.ZipFile(workbook([1], [2], [3])) as old, zipfile.ZipFile("w.xlsx", "w") as new:
            for name in old.namelist():
                new.writestr(name, re.sub(b'ref="A1:A3"', b'ref="A1"', old.read(name)))
        assert read_id_file("w.xlsx").values == ["1", "2", "3"]


class TestLimits:
    def test_more_than_a_million_ids(self):
        ids = list(map(str, range(1_000_001)))
        assert read_id_file(saved("\n".join(ids))).values == ids

    @pytest.mark.parametrize(
        ("start", "row"), [("", '"\n'), ("[1", ",1"), ("", '{"a"\n')], ids=["text", "json", "lines"]
    )
    def test_too_many_rows_are_refused_before_any_is_parsed(self, start, row):
        # None of these files would parse.
        with pytest.raises(UnlearnError, match="more than 2,000,000 rows"):
            read_id_file(saved(start + row * (MAX_ROWS + 101)))

    def test_too_many_bytes(self):
        with open("big.txt", "wb") as file:
            file.truncate(MAX_BYTES + 1)
        with pytest.raises(UnlearnError, match="larger than 256 MiB"):
            read_id_file("big.txt")


@pytest.mark.parametrize(
    ("written", "held"),
    [
        ("7", "007"),
        ("7.0", "007"),
        ("7,0", "7"),
        ("007", "7"),
        ("1,234", "1234"),
        ("1.2E+3", "01200"),
        ('="007"', "007"),
        ("'007", "007"),
        ("ANN@EXAMPLE.COM", "ann@example.com"),
        ("ann.smith@example.com", "Ann.Smith@example.com"),
        ("img_3.jpg", "IMG_3.jpg"),
        ("Ann Smith <Ann@example.com>", "ann@example.com"),
    ],
)
def test_a_respelled_id_gets_its_suggestion(written, held):
    assert suggest([written, "8", "bob"], store_of(held, "other")) == {written: held}


def test_a_long_list_gets_suggestions_to_its_end():
    held = {f"{number:06}" for number in range(500)} | {"ann"}
    found = suggest([*map(str, range(500)), "Ann"], lambda values: held & set(values))
    assert (len(found), found["499"], found["Ann"]) == (501, "000499", "ann")


def test_json_records_in_a_wrapper():
    document = {"exported": "today", "rows": [{"id": "007", "n": 1}, {"id": 12, "n": 2}]}
    assert read_id_file(saved(json.dumps(document), "ids.json"), "id").values == ["007", "12"]
