"""A file as people save it gives the values of the clean one, or a message that names the cause."""

import bz2
import csv
import datetime
import gzip
import io
import lzma
import math
import re
import zipfile

import duckdb
import numpy as np
import pytest
import xlsxwriter

from schuss.tabular import Conventions, Kind, TableError, read_table
from schuss.tabular.columns import Labels, interpret

HEADER = ["city", "born", "income", "member", "pet"]
ROWS = [
    ["Zürich", datetime.date(1990, 1, 25), 1234.5, True, "cat"],
    ["Paris, TX", datetime.date(1985, 3, 2), None, False, "dog"],
    ["Zürich", datetime.date(1970, 1, 2), 1.125, True, "dog"],
    [None, datetime.date(1969, 12, 31), -1.5e-12, False, "cat"],
]
VALUES = {
    "city": ["zürich", "paris, tx", "zürich", ""],
    "born": [7329, 5539, 1, -1],
    "income": [1234.5, None, 1.125, -1.5e-12],
    "member": ["true", "false", "true", "false"],
    "pet": ["cat", "dog", "dog", "cat"],
}


def text(separator=",", **options):
    buffer = io.StringIO()
    csv.writer(buffer, delimiter=separator, lineterminator="\n", **options).writerows([HEADER, *ROWS])
    return buffer.getvalue()


def aligned(side):
    rows = [["" if cell is None else str(cell) for cell in row] for row in [HEADER, *ROWS]]
    return "".join("".join(f"{cell:{side}12}" for cell in row) + "\n" for row in rows)


CLEAN = text()
HEAD, BODY = CLEAN.split("\n", 1)


def serial(date):
    return (datetime.date.fromisoformat(date) - datetime.date(1899, 12, 30)).days


def values(column, kind=None):
    _, read = interpret(column, kind)
    if isinstance(read, Labels):
        return [read.keys[code] for code in read.codes]
    return [None if math.isnan(value) else value for value in read.values()]


def contents(table):
    assert len(table.columns) == len(HEADER)
    return {name: values(table[name]) for name in HEADER}


@pytest.fixture
def read(tmp_path):
    def read(data, target="pet", name="table.csv", header=True, encoding=None, **conventions):
        (tmp_path / name).write_bytes(data if isinstance(data, bytes) else data.encode())
        return read_table(
            tmp_path / name, [target], Conventions(**conventions), header=header, encoding=encoding
        )

    return read


@pytest.fixture
def column(read):
    def column(*cells, separator="\t", **conventions):
        return read("".join(f"{cell}{separator}pet\n" for cell in ["x", *cells]), **conventions)["x"]

    return column


SAME = {
    "clean": CLEAN,
    "semicolons": text(";"),
    "tabs": text("\t"),
    "bars": text("|"),
    "decimal commas": text(";").replace(".", ","),
    "all quoted": text(quoting=csv.QUOTE_ALL),
    "spaces around quotes": text(";", quoting=csv.QUOTE_ALL).replace(";", " ; "),
    "stray spaces": text(";").replace(";", "\xa0; ").replace("\n", " \n"),
    "BOM": CLEAN.encode("utf-8-sig"),
    "cp1252": CLEAN.encode("cp1252"),
    "UTF-16": text("\t").encode("utf-16"),
    "separate accents": CLEAN.replace("ü", "u\u0308", 1),
    "Windows line ends": CLEAN.replace("\n", "\r\n"),
    "mixed line ends": CLEAN.replace("\n", "\r", 2),
    "no last line end": CLEAN.rstrip(),
    "capitals": CLEAN.upper(),
    "one cell in capitals": CLEAN.replace("dog", "DOG", 1),
    "title": "Pet\n\nExported: today\n" + CLEAN,
    "padded title": "Pet,,,,\n,,,,\n" + CLEAN,
    "separator line": "sep=;\n" + text(";"),
    "group names": "Person,,,Club,\n" + CLEAN,
    "blank rows": CLEAN.replace("\n", "\n\n  \n,,,,\n"),
    "separator after data rows": HEAD + "\n" + BODY.replace("\n", ",\n"),
    "separator after all rows": CLEAN.replace("\n", ",\n"),
    "separator after the header": HEAD + ",\n" + BODY,
    "repeated header": CLEAN + HEAD,
    "joined with their marks": ("\ufeff" + CLEAN + "\ufeff" + HEAD).encode(),
    "long preamble": "# A line about the pet, its owner, and so on\n" * 150 + CLEAN,
    "title as full as the header": "Who,When,How much,Club,What\n" + CLEAN,
    "fenced": f"```csv\n{CLEAN}```\n",
    "source note": CLEAN + "Source: a survey\n",
    "padded source note": CLEAN + "Source: a survey,,,,\n",
    "notes with commas and quotes": CLEAN
    + '\nData of the Bureau, Bern, 2020\n"Pet" is 5" or more\n* guessed\n',
    "numbered notes": CLEAN + "Notes\n1. Estimated, see the text\n2. Revised in 2019\n",
    "note in two cells": CLEAN + "Source:,a survey,,,\n",
    "count of rows": CLEAN + "(4 rows)\n\x1a",
    "totals": CLEAN + "Total,,1235.6,,\n",
    "second table": CLEAN + "\ncode,meaning\n1,tame\n2,wild\n",
    "padded second table": CLEAN + ",,,,\ncode,meaning,,,\n1,tame,,,\n2,wild,,,\n",
    "units": f"{HEAD}\n,,EUR,,\n{BODY}",
    "units for all": f"{HEAD}\n(name),(date),[EUR/a],-,-\n{BODY}",
    "no units": f"{HEAD}\n,-,-,,\n{BODY}",
    "rule": f"{HEAD}\n----,----,------,---,---\n{BODY}",
    "title and header between blocks": CLEAN.replace("\nZürich,1970", f"\nThe south\n{HEAD}\nZürich,1970"),
    "title between blocks": CLEAN.replace("\nZürich,1970", "\n\nThe south\nZürich,1970"),
    "padded title between blocks": CLEAN.replace("\nZürich,1970", "\n,,,,\nThe south,,,,\nZürich,1970"),
    "comment between rows": CLEAN.replace("\nZürich,1970", "\n# checked, twice\nZürich,1970"),
    "Markdown": re.sub("(?m)^(.+)$", r"| \1 |", text("|")).replace("\n", "\n|---|---|---|---|---|\n", 1),
    "spaces and quotes": text(" ", quoting=csv.QUOTE_NONNUMERIC),
    "aligned left": aligned("<"),
    "aligned right": aligned(">"),
    "aligned under a title": "Pet owners of the town\n\n" + aligned("<") + "\nSource: a survey of 2020\n",
    "serial dates": re.sub(r"19..-..-..", lambda date: str(serial(date[0])), CLEAN),
    **{f"gaps as {gap}": CLEAN.replace(",,", f",{gap},").replace("\n,", f"\n{gap},") for gap in "?-"},
    **{
        f"gap as {gap}": CLEAN.replace(",,", f",{gap},")
        for gap in ["NA", "n/a", "NULL", "None", "#DIV/0!", ".", "***", "---"]
    },
}


@pytest.mark.parametrize("variant", SAME)
def test_text_variants_give_the_clean_values(read, variant):
    assert contents(read(SAME[variant])) == VALUES


def test_workbook_with_a_cover_sheet_and_a_title(tmp_path):
    with xlsxwriter.Workbook(tmp_path / "a.XLSX", {"default_date_format": "dd/mm/yy"}) as book:
        book.add_worksheet("Cover").write_row(0, 0, ["Read", "me"])
        sheet = book.add_worksheet("Data")
        for number, row in enumerate([["Pets"], [], HEADER, *ROWS[:2], [], *ROWS[2:]], 1):
            sheet.write_row(number, 1, row)
    table = read_table(tmp_path / "a.XLSX", ["pet"])
    assert contents(table) == VALUES
    assert table["pet"].places[3] == "row 9"
    assert "Read the sheet 'Data' and not 'Cover'" in table.notes[-1]
    with pytest.raises(TableError, match="Did you mean 'Data'"):
        read_table(tmp_path / "a.XLSX", ["pet"], sheet="dat")


def test_parquet_whose_names_look_like_patterns_and_sql(tmp_path):
    name, path = 'x"; DROP TABLE t; --', tmp_path / "year=2020" / "it's [1].parquet"
    path.parent.mkdir()
    with duckdb.connect() as database:
        columns = 'city TEXT, born DATE, income DOUBLE, member BOOL, pet TEXT, "x""; DROP TABLE t; --" INT'
        database.execute(f"CREATE TABLE t ({columns})")
        database.executemany("INSERT INTO t VALUES (?, ?, ?, ?, ?, 7)", ROWS)
        database.table("t").write_parquet(str(path))
    table = read_table(path, ["pet"])
    assert values(table[name]) == [7] * 4
    table.columns.pop()
    assert contents(table) == VALUES


def test_whatever_is_skipped_is_reported(read):
    assert read(f"Pets\n{CLEAN}\n\n{HEAD}").notes == [
        "Skipped 1 line above the header: 'Pets'.",
        "Skipped 2 blank rows, starting on line 7.",
        "Skipped 1 repeated header, starting on line 9.",
    ]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("", "empty"),
        (HEAD, "no rows of data"),
        (CLEAN.replace('"', ""), "Line 3 has 6 cells .* header on line 1 has 5"),
        (CLEAN + "Zürich,1990-01-25\n", "Line 6 has 2 cells"),
        (CLEAN + "Zürich\n", "Line 6 has 1 cell"),
        (CLEAN.replace(",1.125", ""), "Line 4 has 4 cells"),
        (CLEAN.replace(",True,dog", ""), "Line 4 has 3 cells"),
        (CLEAN.replace("Zürich,1970-01-02,1.125,", "Zürich;1970-01-02;1.125;"), "Line 4 has 2 cells"),
        (CLEAN.replace("1990-01-25,", "").replace("1970-01-02,", "") + BODY * 2, "Line 2 has 4 cells"),
        (CLEAN + "Lond", "Line 6 has 1 cell"),
        (CLEAN + "7,Zürich,1990-01-25,1,True,cat\n", "Line 6 has 6 cells"),
        (HEAD + ",note\n" + BODY, "Line 2 has 5 cells"),
        (HEAD + "\n" + BODY.replace("\n", ",7\n"), "Line 2 has 6 cells"),
        (f"{CLEAN}\ntown,died,debt,paid,bird\n{BODY}", "Line 7 .* header of a second table"),
        (BODY, "no column 'pet'.* pass --no-header"),
        (CLEAN.replace("cat", '"cat', 1), "starts on line 2 .* quote"),
        (CLEAN + "Total,,999,,\n", "line 6, so the last row seems to hold totals"),
        (
            CLEAN.replace("1234.5", "EUR") + BODY * 2,
            "'income' has 'EUR' on line 2, but otherwise holds numbers",
        ),
        (CLEAN.replace("1.125", "inf"), "'inf' on line 4"),
        (CLEAN.replace("1.125", "1.8e307"), "'1.8e307' on line 4"),
        (CLEAN.replace("1985-03-02", "1985-02-30"), "'1985-02-30' on line 3, but otherwise holds dates"),
        (CLEAN.replace("member", "city"), "2 columns are named 'city'"),
        (gzip.compress(CLEAN.encode() * 50, mtime=0), "does not hold text"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "bytes",
)
def test_broken_files_get_the_cause(read, data, message):
    with pytest.raises(TableError, match=message):
        contents(read(data))


@pytest.mark.parametrize("name", ["a.xlsx", "a.parquet"])
def test_a_file_of_another_kind_than_its_name_says(read, name):
    with pytest.raises(TableError, match="cannot be read as"):
        read(CLEAN, name=name)


@pytest.mark.parametrize("variant", ["clean", "decimal commas", "padded title"])
def test_a_mistyped_name_suggests_the_nearest(read, variant):
    with pytest.raises(TableError, match="Did you mean 'income'"):
        read(SAME[variant], "incme")["incme"]


def test_a_value_is_not_taken_for_a_name(read):
    with pytest.raises(TableError, match="The header may be line 1"):
        read(CLEAN, "cat")


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["1,234.5", "1,234", "2"], [1234.5, 1234, 2]),
        (["1.234,5", "1.234", "2"], [1234.5, 1234, 2]),
        (["1\u202f234,5", "1'234.5", "1,23,456"], [1234.5, 1234.5, 123456]),
        (["0,123", "1,234"], [0.123, 1.234]),
        (["1.234", "2.345"], [1.234, 2.345]),
        (["−3", "(4.5)", "6-", "+7", "１２"], [-3, -4.5, -6, 7, 12]),
        (["$1,200.50", "-$3", "4"], [1200.5, -3, 4]),
        (["50%", "12,5 %"], [0.5, 0.125]),
        (["1E3", ".5", "2."], [1000, 0.5, 2]),
        (["1_2", "1_3"], ["1_2", "1_3"]),
        (["$5", "€5"], ["$5", "€5"]),
        (["1", "2.0", "2", "3+", "3+"], ["1", "2", "2", "3+", "3+"]),
        (["+", "-", "+"], ["+", "-", "+"]),
        (["AA", "Aa", "aa"] * 2, ["AA", "Aa", "aa"] * 2),
        (["AA", "Aa", "aa"] * 2 + ["NULL"], ["AA", "Aa", "aa"] * 2 + ["NULL"]),
        (["M"] * 20 + ["F", "m"], ["m"] * 20 + ["f", "m"]),
        (["None", "mild", "NA"], ["none", "mild", ""]),
        (["May", "June"], ["may", "june"]),
    ],
)
def test_spellings_of_values(column, cells, expected):
    assert values(column(*cells)) == expected


@pytest.mark.parametrize(
    "form",
    ["%Y-%m-%d", "%Y/%m/%d", "%d/%m/%Y", "%m/%d/%y", "%d.%m.%Y", "%d %b %Y", "%d-%b-%y", "%A, %B %d, %Y"],
)
@pytest.mark.parametrize(
    ("time", "day"), [("", 0), (" 06:00", 0.25), (" 6:00:00 PM", 0.75), (" 07:00+01:00", 0.25)]
)
def test_spellings_of_dates(column, form, time, day):
    dates = [datetime.date(2024, 2, 1), datetime.date(2024, 1, 31)]
    assert values(column(*(date.strftime(form) + time for date in dates))) == [19754 + day, 19753 + day]


def test_a_year_of_two_digits_does_not_depend_on_today(column):
    dates = [datetime.date(year, 1, 31) for year in (1950, 1970, 1999, 2000, 2049)]
    expected = [(date - datetime.date(1970, 1, 1)).days for date in dates]
    for form in ("%d/%m/%y", "%d %b %y"):
        assert values(column(*(date.strftime(form) for date in dates))) == expected


def test_an_impossible_day_is_not_taken_for_a_year(column):
    assert values(column("31/01/24", "32/01/24"), Kind.DATE) == [19753, None]


def test_dates_as_numbers_are_dates_when_asked(column):
    assert values(column("45323", "20240131"), Kind.DATE) == [19754, 19753]


def test_ambiguous_dates_need_an_option(column):
    with pytest.raises(TableError, match=r"'01/02/2024' on line 2, .* --dates day-first"):
        values(column("01/02/2024", "03/03/2024"))
    assert values(column("01/02/2024", dates="day-first")) == [19754]
    assert values(column("01/02/2024", dates="month-first")) == [19724]


@pytest.mark.parametrize(("cell", "separator"), [("1.234", ";"), ("1,234", ";"), ("1,234", "\t")])
def test_ambiguous_numbers_need_an_option(column, cell, separator):
    with pytest.raises(TableError, match=r"on line 2, .* --decimal comma"):
        values(column(cell, "5", separator=separator))
    found = {mark: values(column(cell, separator=separator, decimal=mark)) for mark in ("point", "comma")}
    assert found.pop("point" if "." in cell else "comma") == [1.234]
    assert list(found.values()) == [[1234]]


def test_other_columns_settle_an_ambiguous_one(read):
    assert values(read("x;y;pet\n1.234;0,5;cat\n")["x"]) == [1234]


def test_a_decimal_after_many_whole_numbers(column):
    assert values(column(*range(30_000), 2.5))[-2:] == [29_999, 2.5]


def test_ticket_numbers_are_labels_but_a_recurring_word_is_a_slip(column):
    numbers = np.arange(100, 160).tolist()
    assert interpret(column(*numbers, *(f"PC {n}" for n in range(20))))[0] is Kind.CATEGORY
    with pytest.raises(TableError, match=r"'<5' on line 62 \(and 19 more\)"):
        interpret(column(*numbers, *["<5"] * 20))
    assert values(column(7, "<5"), Kind.NUMBER) == [7, None]


def test_names_that_differ_only_in_case_stay_apart(read):
    table = read("x,X,pet\n1,2,cat\n")
    assert (values(table["x"]), values(table["X"])) == ([1], [2])


def test_a_file_of_one_column_keeps_its_gaps_and_decimal_commas(read):
    assert values(read('x\n1,5\n""\n2,5\n', "x")["x"]) == [1.5, None, 2.5]


@pytest.mark.parametrize(("separator", "mark"), [(",", "."), (";", ",")])
def test_a_long_column_is_held_as_numbers_and_a_late_slip_is_still_found(column, separator, mark):
    numbers = (np.arange(9000) / 8).tolist()
    cells = [*(str(number).replace(".", mark) for number in numbers), "NA"]
    long = column(*cells, separator=separator)
    assert long.values.dtype == np.float64
    assert values(long) == [*numbers, None]
    late = column(*cells, "tall", separator=separator)
    assert values(late, Kind.CODE) == [*cells, "tall"]
    assert values(late, Kind.NUMBER) == [*numbers, None, None]
    with pytest.raises(TableError, match="'tall' on line 9003"):
        interpret(late)


def test_a_long_column_keeps_its_leading_zeros(column):
    codes = [f"{number:05}" for number in range(9000)]
    assert values(column(*codes), Kind.CODE) == codes


def test_a_late_letter_of_cp1252(read):
    table = read(("x,pet\n" + "1,cat\n" * 9000 + "2,Bär\n").encode("cp1252"))
    assert (len(table), values(table["pet"])[-1]) == (9001, "bär")


def cells(table):
    return {column.name: column.written().tolist() for column in table.columns}


@pytest.mark.parametrize("first", [0, 8000])
def test_a_long_column_keeps_the_digits_of_its_ids(column, first):
    ids = [str(10**17 * (number >= first) + number) for number in range(9000)]
    assert values(column(*ids), Kind.CODE) == ids


def test_what_surrounds_the_table_is_reported(read):
    blocks = CLEAN.replace("\nZürich,1970", "\n\nSouth\nZürich,1970").replace("\n", "\n,,EUR,,\n", 1)
    assert read(blocks + "Total,,1235.6,,\nSource: a survey\n").notes == [
        "Skipped 1 line above the first row of data: 'EUR'.",
        "Skipped 1 line between rows of data: 'South'.",
        "Skipped 1 line below the table: 'Source: a survey'.",
        "Skipped 1 blank row, starting on line 5.",
        "Skipped the totals on line 9.",
    ]


@pytest.mark.parametrize("count", [4113, 4114, 4115, 4116])
def test_a_full_width_note_is_found_wherever_a_batch_ends(read, count):
    table = read(
        "x,y,pet\n" + "1,2,cat\n2,3,dog\n" * (count // 2) + "1,3,cat\n" * (count % 2) + "From,the,zoo\n" * 2
    )
    assert len(table) == count


def test_odd_rows_at_the_edges_are_data(read):
    rows = [f"{n},{n + 1},a{n}" for n in range(120)]
    assert len(read("\n".join(["x,y,pet", *rows, *(f"low,low,b{n}" for n in range(30))]))) == 150
    assert len(read("\n".join(["x,y,z,pet", *(f"1,{row}" for row in rows), "7,low,low,b"]))) == 121
    mail = ["Re: lunch,ann,cat", *(f"note {n},to{n},cat" for n in range(20)), "Note: late,bob,cat"]
    assert len(read("\n".join(["subject,to,pet", *mail]))) == 22


def test_a_note_whose_comma_gives_it_the_width_of_the_table(read):
    assert len(read("land,pet\nPeru,1\nChad,2\nIran,3\nSource: Census, 2020\n")) == 3


def test_a_row_that_has_only_its_name_is_data(read):
    assert len(read(CLEAN.replace("\n", "\nOslo,,,,\n"))) == 9


def test_rows_that_leave_out_empty_last_cells(read):
    table = read("x,pet,y,note\n1,cat,2,ill\n2,dog,3\n3,cat\n4,dog,5\n")
    assert [cells(table)[name] for name in ("y", "note")] == [["2", "3", "", "5"], ["ill", "", "", ""]]
    assert table.notes == ["Took the missing last cells as gaps in 3 rows, starting on line 3."]


def test_spaces_do_not_tell_which_cell_a_row_lacks(read):
    with pytest.raises(TableError, match="Line 3 has 2 cells"):
        read("x y pet\n1 2 3\n10 20\n30 40\n" + "1 22 3\n" * 5)


@pytest.mark.parametrize(
    "data",
    [
        '"x" "pet"\n"a" 1 "old cat"\n"b" 2 "dog"\n',
        '"x","pet"\n"a",1,"old cat"\n"b",2,"dog"\n',
        "x\tpet\na\t1\told cat\nb\t2\tdog\n",
        "   x      pet\na  1  old cat\nb  2      dog\n",
    ],
)
def test_row_names_without_a_heading(read, data):
    assert cells(read(data)) == {"unnamed 1": ["a", "b"], "x": ["1", "2"], "pet": ["old cat", "dog"]}


@pytest.mark.parametrize(
    "data",
    [
        "x y pet\n1 2.5 cat\n10   3 dog\n",
        "# x y pet\n1 2.5 cat\n10 3 dog\n",
        "x\ty\tpet\n1\t\t2.5\tcat\n10\t3\tdog\n",
        "  x\t y pet \n  1\t2.5 cat \n 10\t 3 dog \n",
    ],
)
def test_white_space_between_columns(read, data):
    assert cells(read(data)) == {"x": ["1", "10"], "y": ["2.5", "3"], "pet": ["cat", "dog"]}


def test_aligned_names_and_values_that_hold_spaces(read):
    table = read("id   years at school  pet\n 1       12-15 years  cat\n 2        < 12 years  dog\n")
    assert cells(table)["years at school"] == ["12-15 years", "< 12 years"]


@pytest.mark.parametrize("separator", [",", ";", "\t", " ", "   "])
def test_no_header(read, separator):
    data = "# 1 age\n# 2 weight, in kg\n#\n# 3 pets\n" + "1,2,3\n4.5,5,6\n7,8,9\n".replace(",", separator)
    assert cells(read(data, "3", header=False)) == {
        "1": ["1", "4.5", "7"],
        "2": ["2", "5", "8"],
        "3": ["3", "6", "9"],
    }


@pytest.mark.parametrize("target", ["cat", "dog", "3", "species"])
def test_a_file_without_a_header_is_not_read_as_if_it_had_one(read, target):
    with pytest.raises(TableError, match="--no-header"):
        read("5.1,3.5,cat\n4.9,3,dog\n4.7,3.2,cat\n4.6,3.1,cat\n", target)


def test_numbers_may_name_the_columns(read):
    assert len(read("0,1,2\n5,7,1\n6,3,0\n", "2")) == len(read("land,2020,2019\na,7,1\nb,3,0\n", "2019")) == 2


@pytest.mark.parametrize(
    ("separator", "written", "meant"),
    [
        ("\t", ['"Big deal', "plain", 'a 5"', "end"], None),
        ("\t", ['"Big" deal', '"open', "never closed"], None),
        ("|", ['"Big deal', "plain", 'a 5"'], None),
        (",", ['a 5" nail', '"Big" deal'], None),
        (",", [r'"say \"hi\", twice"', r'"a 5\""', '"plain"'], ['say "hi", twice', 'a 5"', "plain"]),
        (",", ['"say "hi, you" twice"', '"C:\\dir\\"'], ['say "hi, you" twice', "C:\\dir\\"]),
        (",", ['"two\nlines, and, more"', '"a 5"" nail"'], ["two\nlines, and, more", 'a 5" nail']),
        ("\t", ['"two\nlines"', '"a\tb"'], ["two\nlines", "a\tb"]),
        (
            ",",
            ['"' + "long, " * 40_000 + 'cell"', "x" * 200_000],
            ["long, " * 40_000 + "cell", "x" * 200_000],
        ),
    ],
    ids=range(9),
)
@pytest.mark.parametrize("order", ["n text pet", "pet n text", "text pet n"])
def test_quotes(read, separator, written, meant, order):
    rows = [{"n": "n", "text": "text", "pet": "pet"}]
    rows += [{"n": str(n), "text": cell, "pet": "cat"} for n, cell in enumerate(written)]
    table = read("".join(separator.join(map(row.get, order.split())) + "\n" for row in rows))
    assert cells(table)["text"] == (meant or written)


def test_stray_quotes_between_commas_do_not_swallow_rows(read):
    with pytest.raises(TableError, match=r"starts on line 2 .* quote"):
        read('n,text,pet\n1,"Big,cat\n2,plain,dog\n3,a 5",cat\n')


def test_thousands_beside_small_numbers(read):
    assert values(read('x,pet\n"12,426",cat\n776,dog\n')["x"]) == [12426, 776]
    with pytest.raises(TableError, match="two ways"):
        values(read('x,pet\n"12,426",cat\n"1,776",dog\n')["x"])


def zipped(data, names=("table.csv",)):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name in names:
            archive.writestr(name, data)
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("name", "compress"),
    [("a.csv.gz", gzip.compress), ("a.BZ2", bz2.compress), ("a.txt.xz", lzma.compress), ("a.zip", zipped)],
)
def test_compressed_text(read, name, compress):
    packed = compress(CLEAN.encode("cp1252"))
    assert contents(read(packed, name=name)) == VALUES
    for damaged in (packed[:-20], CLEAN):
        with pytest.raises(TableError, match="cannot be read to its end"):
            read(damaged, name=name)


def test_an_archive_of_several_files(read):
    with pytest.raises(TableError, match=r"holds 'test\.csv', 'train\.csv'"):
        read(zipped(CLEAN, ["test.csv", "train.csv"]), name="a.zip")


@pytest.mark.parametrize(
    ("encoding", "word"), [("cp1251", "Москва"), ("gbk", "北京"), ("shift_jis", "東京、女")]
)
def test_other_encodings_are_named(read, encoding, word):
    data = f"{word},pet\n{word}1,cat\n".encode(encoding)
    for unicode in ("utf-8", "utf-16"):
        table = read(data.decode(encoding).encode(unicode), word)
        assert (cells(table)[word], table.notes) == ([word + "1"], [])
    assert cells(read(data, word, encoding=encoding))[word] == [word + "1"]
    assert re.search("taken to be (cp1252|latin-1).*--encoding", read(data).notes[0])
    for lookup in (lambda: read(data, word), lambda: read(data)[word]):
        with pytest.raises(TableError, match=r"no column .* taken to be (cp1252|latin-1)"):
            lookup()
    with pytest.raises(TableError, match="not all in the encoding utf-8"):
        read(data, encoding="utf-8")


@pytest.mark.parametrize("name", ["klingon", "base64"])
def test_an_unknown_encoding(read, name):
    with pytest.raises(TableError, match="not the name of an encoding"):
        read(CLEAN, encoding=name)


def test_missing_columns_are_named_at_once(read):
    with pytest.raises(TableError, match=r"no columns 'incme', 'age'\. Did you mean 'income'"):
        read(CLEAN).select(["city", "incme", "age"])


def test_a_hidden_sheet_is_read_only_when_asked(tmp_path):
    with xlsxwriter.Workbook(tmp_path / "a.xlsx") as book:
        old, new = book.add_worksheet("Old"), book.add_worksheet("New")
        old.write_column(0, 0, ["pet", "dodo"])
        new.write_column(0, 0, ["pet", "cat"])
        new.activate()
        old.hide()
    table = read_table(tmp_path / "a.xlsx", ["pet"])
    assert cells(table) == {"pet": ["cat"]}
    assert "not the hidden 'Old'" in table.notes[0]
    assert cells(read_table(tmp_path / "a.xlsx", ["pet"], sheet="old")) == {"pet": ["dodo"]}


@pytest.mark.parametrize("stray", ["x", 7])
@pytest.mark.parametrize("place", ["Z1048576", "XFD1048576"])  # the second would take 500 GB as a rectangle
def test_a_stray_cell_in_a_far_corner(tmp_path, place, stray):
    with xlsxwriter.Workbook(tmp_path / "a.xlsx", {"default_date_format": "dd/mm/yy"}) as book:
        sheet = book.add_worksheet()
        for number, row in enumerate([HEADER, *ROWS], 10):
            sheet.write_row(number, 2, row)
        sheet.write(place, stray)
    table = read_table(tmp_path / "a.xlsx", ["pet"])
    assert contents(table) == VALUES
    assert table["pet"].places[0] == "row 12"
    assert f"Skipped 1 row below the table: '{stray}'." in table.notes
